# @package _global_
# This recipe is a short second stage on long conversations, for the trained drafter in drafter.init.
# The keys that it does not set get the values of recipe=auto.
recipe: long_context
_derived_: true
data:
  max_length: 131072
  split_limit: 4
  holdout: 16
train:
  epochs: 1
  replay: 1
  lr: 1.0e-4
validation:
  every: 100
checkpoint:
  every: 100
