"""The drafter that the settings describe, and whether its sizes allow FP8 on this GPU."""

from collections.abc import Sequence

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.assembler import why_fp8_is_miscompiled
from dflash_ddp.core.devices import NO_FP8, Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.fp8 import ALIGNMENT
from dflash_ddp.core.pretrained import TargetFacts, load_config, load_facts
from dflash_ddp.drafter.importing import read_spec
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.fast import why_not_fast


def planned_spec(settings: Settings, facts: TargetFacts | None = None) -> DrafterSpec:
    """The mask token may still be unknown. It is data to the compiled graphs, so any will do for them."""
    facts, drafter = facts or load_facts(settings.target), settings.drafter
    spec = DrafterSpec.for_target(drafter, facts, drafter.mask_token_id or 0)
    return (spec.sized_as(read_spec(drafter.init, facts)) if drafter.init else spec).with_yarn(drafter, facts)


def why_not_fp8(sizes: DrafterSpec | TargetFacts, gpu: Gpu) -> str | None:
    if not gpu.has_fp8:
        return NO_FP8
    if any(size % ALIGNMENT for size in (sizes.hidden_size, sizes.mlp_size, sizes.vocab_size)):
        return f"the target's width, MLP and vocabulary must be multiples of {ALIGNMENT}"
    return why_fp8_is_miscompiled(gpu.capability)


def check_precision(settings: Settings, spec: DrafterSpec, device: torch.device, roles: Sequence[str] = ()) -> None:
    """`roles` are the sections to check. Without any, those that a run has."""
    roles = roles or (["train"] if settings.features.external else ["target", "train"])
    for name in roles if device.type == "cuda" else ():
        if getattr(settings, name).precision != "fp8":
            continue
        slow = why_not_fast(load_config(settings.target), settings, device) if name == "target" else None
        if reason := why_not_fp8(spec, Gpu.of(device)) or slow:
            raise UserError(f"{name}.precision=fp8 is not possible: {reason}. Set {name}.precision=bf16.")
