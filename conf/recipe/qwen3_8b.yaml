# @package _global_
# This recipe repeats the run of the DFlash paper.
recipe: qwen3_8b
target:
  name: Qwen/Qwen3-8B
data:
  max_length: 3072
  row_tokens: 12288
train:
  anchors_per_row: 2048
