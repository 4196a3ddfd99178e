# @package _global_
# This recipe is for eight 80 GB GPUs. It trains the architecture of the published DFlash2 drafter for this target,
# with distillation and Muon.
recipe: qwen3_8_27b_dflash2
target:
  name: Qwen/Qwen3.8-27B
data:
  max_length: 16384
  row_tokens: 40000
drafter:
  kind: dflash2
  block_size: 8
  target_layer_ids: [5, 19, 33, 47, 61]
  sliding_window: 2048
  full_layers: 0
  causal: false
train:
  anchors_per_row: 2048
  loss: kl
  optimizer: muon
  lr: 1.0e-3
