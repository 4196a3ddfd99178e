"""The settings that come with the drafter to evaluate: its target, and its chat template's variables."""

from dflash_ddp.cli.layers import Layer
from dflash_ddp.config import Settings
from dflash_ddp.core.errors import Damaged
from dflash_ddp.core.overrides import escaped


def export_layers(settings: Settings) -> list[Layer]:
    if not (settings.drafter.path or settings.run_dir.export.provenance.is_file()):
        return []
    from dflash_ddp.drafter.exporting import read_provenance  # Late, since these import torch.
    from dflash_ddp.drafter.importing import locate

    export = locate(settings.drafter.path or settings.run_dir.export.path, weights=False)
    try:
        made = read_provenance(export)
    except Damaged:  # train writes it again, and evaluate refuses it.
        return []
    if not made:
        return []
    values = {"target.name": made.target, "target.revision": made.revision}
    values_of_data = {"data.thinking": made.thinking, "data.template_kwargs": made.template_kwargs}
    known = {name: value for name, value in (values | values_of_data).items() if value not in (None, {})}
    return [Layer(str(export.provenance), escaped(known))]
