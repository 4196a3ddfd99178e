# @package _global_
# Eight 80 GB GPUs. Four sliding layers and a full one, as in the published drafter for this target.
recipe: qwen3_6_27b
target:
  name: Qwen/Qwen3.6-27B
data:
  max_length: 16384
  row_tokens: 40000
drafter:
  sliding_window: 2048
train:
  anchors_per_row: 2048
