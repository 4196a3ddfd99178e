# A defaults list may name this. Every value is checked against dflash_ddp/config/ either way.
