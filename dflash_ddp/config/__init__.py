"""The typed settings. Hydra stops at the entry point; everything past it takes these records."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dflash_ddp.config.command_keys import (
    BenchSettings,
    EvaluateSettings,
    ExportSettings,
    PlanSettings,
    PrepareSettings,
    RegenerateSettings,
    ReportSettings,
)
from dflash_ddp.config.data_keys import DataSettings
from dflash_ddp.config.keys import check_ranges, key
from dflash_ddp.config.target_keys import FeatureSettings, TargetSettings
from dflash_ddp.config.training_keys import (
    CheckpointSettings,
    CompileSettings,
    DistributedSettings,
    DrafterSettings,
    MonitorSettings,
    TopologySettings,
    TrainSettings,
    ValidationSettings,
)
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import RunDir


@dataclass
class Settings:
    recipe: str = key("auto", "auto, or another file in conf/recipe. With no target and no data, it is demo.")
    output_dir: str | None = key(None, "Where the run's files go. Unset: runs/ and the target's name.")
    seed: int = key(0, "Decides initial weights, row order, anchors and sampling.", least=0, most=2**32 - 1, fixed=True)
    device: str = key("auto", "auto is the GPU on a machine that has one.", among=("auto", "cuda", "cpu"))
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
    export: ExportSettings = field(default_factory=ExportSettings)
    plan: PlanSettings = field(default_factory=PlanSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    bench: BenchSettings = field(default_factory=BenchSettings)

    @property
    def run_dir(self) -> RunDir:
        named_after = Path(os.path.abspath(os.path.expanduser(self.target.name))).name
        return RunDir(Path(self.output_dir or f"runs/{named_after}").expanduser())

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """A copy with these, by the dotted names of keys in sections."""
        changed = copy.deepcopy(self)
        for name, value in values.items():
            section, _, within = name.partition(".")
            setattr(getattr(changed, section), within, value)
        return changed

    def check(self) -> None:
        """Refuse impossible values: each key alone, then each section's own `check`, where it has one."""
        check_ranges(self)
        for section in vars(self).values():
            if hasattr(section, "check"):
                section.check()
        if self.data.in_chunks and self.data.row_tokens < 2 * self.drafter.block_size:
            raise UserError(
                f"data.row_tokens={self.data.row_tokens} is too short a chunk for drafter.block_size="
                f"{self.drafter.block_size}; raise it to twice that, or lower data.max_length to it."
            )
        if (self.drafter.kind, self.train.loss) == ("dspark", "topk_kl"):
            raise UserError("train.loss=topk_kl cannot train DSpark's Markov head; set train.loss=dspark.")
