# This file is empty. It exists for users' config files that name `schema` in their defaults list.
# Every value is checked against dflash_ddp/config/ whether they name it or not.
