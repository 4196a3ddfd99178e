"""The compile cache's own records."""

import os
from concurrent.futures import Future
from threading import Event

from dflash_ddp.config.sections import CompileSettings
from dflash_ddp.core.compile_cache import CompileCache


def test_the_count_of_recompiles_sees_a_new_graph():
    import torch

    from dflash_ddp.core.compile_cache import graphs_traced

    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    counts = [(double(torch.ones(size)), graphs_traced())[1] for size in (2, 2, 3)]
    assert counts[0] == counts[1] == counts[2] - 1


def test_a_tuning_result_that_a_peer_rewrote_is_no_damage_but_a_torn_one_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    cache = CompileCache(CompileSettings(cache_dir=str(tmp_path)))
    with cache.use(fill=True):
        for name in ("a.best_config", "b.best_config", "c.py"):
            (cache.folder / name).write_text("{}")
    (cache.folder / "a.best_config").write_text('{"time_taken_ms": 9}')
    (cache.folder / "b.best_config").write_text('{"ti')
    with cache.use(fill=True):
        assert sorted(path.name for path in cache.folder.glob("?.*")) == ["a.best_config", "c.py"]


def test_a_warm_up_ends_the_compile_workers_without_waiting_for_them(tmp_path, monkeypatch):
    from torch._inductor import async_compile

    warm_up_ended, ended_later = Event(), Future()

    class Workers:
        def shutdown(self):
            ended_later.set_result(warm_up_ended.wait(60))

    monkeypatch.setattr(os, "environ", os.environ.copy())
    with CompileCache(CompileSettings(cache_dir=str(tmp_path))).use(fill=True):
        async_compile._pool_set.add(Workers())
    warm_up_ended.set()
    assert ended_later.result(60) and not async_compile._pool_set
