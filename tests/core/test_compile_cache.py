"""The compile cache's own records."""

import os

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
