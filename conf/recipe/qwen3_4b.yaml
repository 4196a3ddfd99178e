# @package _global_
# This recipe fits both the target and the drafter on one 24 GB GPU.
recipe: qwen3_4b
target:
  name: Qwen/Qwen3-4B
data:
  max_length: 4096
  row_tokens: 8192
train:
  anchors_per_row: 512
