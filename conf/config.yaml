# Hydra composes only what you give, which is your arguments and your own files. Those values override the recipe,
# and the recipe overrides the defaults that dflash_ddp/config/ declares. See docs/settings.md.
defaults:
  - recipe: null
  - _self_
