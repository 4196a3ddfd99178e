"""What every role is given."""

from dataclasses import dataclass

from dflash_ddp.config import Settings
from dflash_ddp.pipeline.preflight import Outset
from dflash_ddp.pipeline.schedule import Parcel, Schedule
from dflash_ddp.ranks.groups import Groups
from dflash_ddp.ranks.job import Job
from dflash_ddp.row import Row


@dataclass(frozen=True)
class Run:
    job: Job
    groups: Groups
    settings: Settings
    outset: Outset
    schedule: Schedule

    @property
    def taps(self) -> list[int]:
        return self.outset.state.spec.taps_for(self.settings.train.loss)

    @property
    def feature_shape(self) -> tuple[int, int]:
        return self.settings.data.row_tokens, len(self.taps) * self.outset.state.spec.hidden_size

    def row(self, parcel: Parcel) -> Row:
        corpus = self.outset.corpus
        return corpus.held_out_rows[parcel.row] if parcel.held_out else corpus.row(parcel.row)
