"""How ranks meet."""

import pytest

from dflash_ddp.config import Settings
from dflash_ddp.distributed.job import join
from dflash_ddp.distributed.topology import Launch


@pytest.mark.parametrize(("meeting", "result"), [("broadcast", 7), ("gather", [7])])
def test_after_a_meeting_a_rank_no_longer_counts_as_waiting(meeting, result):
    with join(Settings(device="cpu"), Launch(), "both", "", owns_process=False) as job:
        assert getattr(job, meeting)("a number", 7) == result
        assert job.watchdog.describe() == "Rank 0 (both, going on after a number)"
