"""What a checkpoint says of its run: state.json."""

from dataclasses import dataclass
from typing import Any

from dflash_ddp.data.inputs import DataInputs
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.identity import TargetIdentity

# Formats 2 to 4 only lack fields, here and in the spec, whose defaults say what those runs did. Up to format 5, the
# weights never hold readouts.
FORMAT_VERSION = 6


@dataclass(frozen=True)
class SampledChecksums:
    """All that format 1 knew of its target's weights."""

    files: str  # empty unless target.name was a folder of safetensors
    vocabulary: str


@dataclass(frozen=True)
class Generated:
    """What a run that generated its own answers made them from."""

    prompts: DataInputs
    keys: dict[str, Any]


@dataclass
class RunState:
    """What a run is, and how far it has come. Row order, anchors and learning rate all follow from `step`."""

    spec: DrafterSpec
    settings: dict[str, Any]  # the keys that may not change, by dotted name
    corpus: str  # its fingerprint
    # A state of format 1 has only the last of these three. Resuming gives it the other two in its place.
    target: TargetIdentity | None = None
    data: DataInputs | None = None
    sampled: SampledChecksums | None = None
    generated: Generated | None = None  # With it, `data` describes the file of answers.
    init: str | None = None  # the drafter that it started from
    warmup_steps: int = 0  # fixed at the start, so that a run made longer does not warm up again
    steps: int = 0
    step: int = 0
    tokens: int = 0
    skipped_rows: int = 0
    skipped_steps: int = 0
    troubled_steps: int = 0  # the latest steps in a row that were skipped, or lost a row
    best_step: int = 0  # by validation; its checkpoint stays
    best_acceptance: float = 0.0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RunState":
        records: dict[str, Any] = {
            "spec": DrafterSpec.from_json(fields["spec"]),
            "target": fields["target"] and TargetIdentity(**fields["target"]),
            "data": fields["data"] and DataInputs.from_json(fields["data"]),
            "sampled": fields["sampled"] and SampledChecksums(**fields["sampled"]),
        }
        if generated := fields.get("generated"):
            records["generated"] = Generated(DataInputs.from_json(generated["prompts"]), generated["keys"])
        return cls(**fields | records)


def from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    rest = dict(fields)
    sampled = {"files": rest.pop("target_files", ""), "vocabulary": rest.pop("vocabulary", "")}
    return rest | {"target": None, "data": None, "sampled": sampled}
