# @package _global_
# This recipe trains a small drafter on the embedded conversations, in minutes on any machine.
recipe: smollm2
target:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_length: 256
  row_tokens: 360
  holdout: 16
drafter:
  kind: dflash2
  layers: 2
  block_size: 4
train:
  epochs: 1
  rows_per_step: 3
  anchors_per_row: 96
  loss: kl
  optimizer: muon
  lr: 2.0e-3
checkpoint:
  every: 50
evaluate:
  prompts: 10
  max_new_tokens: 48
