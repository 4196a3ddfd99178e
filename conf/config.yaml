# Every key, with its default and meaning, is declared in dflash_ddp/config/. A recipe changes some of them.
defaults:
  - schema
  - recipe: smollm2
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# Under torchrun every rank would otherwise make a folder and a log of its own.
hydra:
  output_subdir: null
  run:
    dir: .
