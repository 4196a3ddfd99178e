# @package _global_
# The best known settings for the target and the GPU. dflash_ddp/training/auto.py works them out; --cfg job shows them.
recipe: auto
_derived_: true
