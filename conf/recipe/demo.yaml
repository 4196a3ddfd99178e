# @package _global_
# This recipe runs when you name no target, data or recipe. It has the method of auto and the sizes of smollm2.
defaults: [smollm2, _self_]
recipe: demo
drafter:
  target_layer_ids: [0, 5, 9, 13, 16, 20, 23, 25, 27, 28]
train:
  loss: topk_kl
  optimizer: normuon
  momentum: 0.8
  weight_decay: 0.1
  schedule: trapezoid
  decay_share: 0.6
  anchors: even
  dpace_alpha: 0.7
  feature_loss: 5.0
  initialization: target
  lr: 4.7e-3
