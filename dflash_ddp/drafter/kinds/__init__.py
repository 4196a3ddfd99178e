"""The kinds of drafter, one in each file. No code outside these files asks which kind a drafter is.

`dflash.py` lists all that a kind decides. The other kinds are DFlash with added parts, and override what differs.
A spec's kind is `spec.rules`.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from dflash_ddp.drafter.kinds.dflash import DFlash
from dflash_ddp.drafter.kinds.dflash2 import DFlash2
from dflash_ddp.drafter.kinds.dspark import DSpark

Kind: TypeAlias = DFlash

KINDS: dict[str, Kind] = {kind.name: kind for kind in (DFlash(), DFlash2(), DSpark())}


def kind_of_export(config: Mapping[str, Any]) -> Kind:
    """The kind of one of our own exports. It is told by its keys, since people edit `architectures` for an engine."""
    return next(kind for kind in reversed(KINDS.values()) if kind.has_its_keys(config))
