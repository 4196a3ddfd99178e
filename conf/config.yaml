# Hydra composes only what you give: arguments, and your own files. Each key's default and meaning are declared in
# dflash_ddp/config/, and the recipe is laid under your values. See docs/settings.md.
defaults:
  - recipe: null
  - _self_
