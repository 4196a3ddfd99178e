"""The typed settings. Only the command line knows Hydra; all other code takes these dataclasses."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dflash_ddp.config.keys import check_ranges, key, walk
from dflash_ddp.config.sections import (
    OWN_LOSSES,
    UNFIT_LOSSES,
    BenchSettings,
    CheckpointSettings,
    CompileSettings,
    DataSettings,
    DistributedSettings,
    DrafterSettings,
    EvaluateSettings,
    ExportSettings,
    FeatureSettings,
    MonitorSettings,
    PlanSettings,
    PrepareSettings,
    RefreshSettings,
    RegenerateSettings,
    ReportSettings,
    TargetSettings,
    TopologySettings,
    TrainSettings,
    ValidationSettings,
)
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import RunDir


@dataclass
class Settings:
    recipe: str = key(
        "auto",
        "The preset that supplies values for the keys that you do not give. auto works them out from the target and "
        "the GPU. A command that names neither a target nor data uses demo.",
    )
    output_dir: str | None = key(
        None, "The folder for the run's files. If unset, it is runs/ followed by the last part of the target's name."
    )
    seed: int = key(
        0,
        "The random seed for initial weights, the order of the data, anchors and sampling.",
        least=0,
        most=2**32 - 1,
        fixed=True,
    )
    device: str = key(
        "auto", "The device to compute on. auto uses the GPU if the machine has one.", among=("auto", "cuda", "cpu")
    )
    target: TargetSettings = field(default_factory=TargetSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    data: DataSettings = field(default_factory=DataSettings)
    drafter: DrafterSettings = field(default_factory=DrafterSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    monitor: MonitorSettings = field(default_factory=MonitorSettings)
    topology: TopologySettings = field(default_factory=TopologySettings)
    compile: CompileSettings = field(default_factory=CompileSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    prepare: PrepareSettings = field(default_factory=PrepareSettings)
    regenerate: RegenerateSettings = field(default_factory=RegenerateSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    refresh: RefreshSettings = field(default_factory=RefreshSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    plan: PlanSettings = field(default_factory=PlanSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    bench: BenchSettings = field(default_factory=BenchSettings)

    @property
    def run_dir(self) -> RunDir:
        """The run's folder: output_dir, or else a folder in runs/ that is named after the target."""
        target_name = Path(os.path.abspath(os.path.expanduser(self.target.name))).name
        return RunDir(Path(self.output_dir or f"runs/{target_name}").expanduser())

    @property
    def corpus_dir(self) -> Path:
        """The folder for corpora and for the store of images: data.cache_dir, or else one in the run's folder."""
        return Path(self.data.cache_dir).expanduser() if self.data.cache_dir else self.run_dir.corpora

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """Return a copy with other values. Each is named by its section and key, as in "train.lr"."""
        changed = copy.deepcopy(self)
        for name, value in values.items():
            section, _, key_name = name.partition(".")
            setattr(getattr(changed, section), key_name, value)
        return changed

    def check(self) -> None:
        """Refuse impossible values: first of each key alone, then within each section, then across sections."""
        check_ranges(self)
        for section in vars(self).values():
            if hasattr(section, "check"):
                section.check()
        if self.data.in_chunks and self.data.row_tokens < 2 * self.drafter.block_size:
            raise UserError(
                f"data.row_tokens={self.data.row_tokens} is too short a chunk for drafter.block_size="
                f"{self.drafter.block_size}; raise it to twice that, or lower data.max_length to it."
            )
        if reason := UNFIT_LOSSES.get((self.drafter.kind, self.train.loss)):
            raise UserError(f"train.loss={self.train.loss} {reason}; set train.loss={OWN_LOSSES[self.drafter.kind]}.")


# This has every key's default by its dotted name, in the order of the declarations.
DEFAULTS = {name: value for name, value, _ in walk(Settings())}
SECTIONS = {name.partition(".")[0] for name in DEFAULTS if "." in name}
