# @package _global_
# A small drafter on the embedded conversations, in minutes on any machine.
recipe: smollm2
target:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_length: 256
  row_tokens: 256
  holdout: 16
drafter:
  layers: 2
  block_size: 4
train:
  epochs: 1
  rows_per_step: 3
  anchors_per_row: 128
  lr: 1.0e-3
checkpoint:
  every: 50
evaluate:
  max_new_tokens: 64
