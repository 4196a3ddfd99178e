# @package _global_
# The default recipe chooses the best known settings for the target and the GPU. To see them, add --cfg job.
# `_derived_` has dflash_ddp/planning/auto.py work out every key that a recipe and the user leave open.
recipe: auto
_derived_: true
