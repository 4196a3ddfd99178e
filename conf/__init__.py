"""The Hydra configuration, installed as dflash_ddp.conf."""
