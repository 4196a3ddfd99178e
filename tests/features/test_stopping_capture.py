"""`stop` ends a capture, which keeps its shards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until

from dflash_ddp import api
from dflash_ddp.core.errors import Stopped
from dflash_ddp.distributed.stop_requests import ask_to_stop
from dflash_ddp.distributed.watchdog import Watchdog
from dflash_ddp.features.state_store import shard_files


def test_a_capture_that_is_asked_to_stop_keeps_its_shards_and_goes_on_later(small, tmp_path, monkeypatch):
    states, check, rows = tmp_path / "states", Watchdog.check_stop, []
    settings = api.load_settings(*small, f"features.path={states}", f"output_dir={tmp_path / 'run'}")

    def asked_before_the_third_row(watchdog):
        rows.append(None)
        if len(rows) == 3:
            pool.submit(ask_to_stop, settings.run_dir)
            until(lambda: watchdog.stop, "the request to arrive")
        check(watchdog)

    monkeypatch.setattr(Watchdog, "check_stop", asked_before_the_third_row)
    with ThreadPoolExecutor(1) as pool, pytest.raises(Stopped, match="are kept"):
        api.capture(settings)
    kept = shard_files(states)
    api.capture(settings)
    assert len(kept) == 2 and set(kept) < set(shard_files(states))
