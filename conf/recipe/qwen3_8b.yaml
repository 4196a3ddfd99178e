# @package _global_
# The DFlash paper's run.
recipe: qwen3_8b
target:
  name: Qwen/Qwen3-8B
data:
  max_length: 3072
  row_tokens: 12288
train:
  anchors_per_row: 2048
