# @package _global_
# This recipe is for eight 80 GB GPUs. Like the published drafter for this target, its drafter has four sliding-window
# layers and one layer with full attention.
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
