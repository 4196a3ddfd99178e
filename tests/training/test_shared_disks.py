"""What network disks and shared homes do differently."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from harness import train_here

from dflash_ddp import api
from dflash_ddp.config.sections import CompileSettings
from dflash_ddp.core import files
from dflash_ddp.core.compile_cache import CompileCache
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.stop_requests import ask_to_stop
from dflash_ddp.stages.cluster_check import host_memory


@pytest.mark.parametrize(("cached_s", "found"), [(65, True), (1000, False)])
def test_another_nodes_file_is_awaited_for_longer_than_nfs_remembers_a_miss(cached_s, found, monkeypatch):
    slept = []
    monkeypatch.setattr(files, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))
    assert files.appears(SimpleNamespace(exists=lambda: sum(slept) >= cached_s), 300) == found
    assert sum(slept) <= 121


@pytest.mark.parametrize(("name", "remedy"), [("cache", r"Set compile\.cache_dir"), ("run", "another output_dir")])
def test_a_disk_without_locks_is_named_with_its_key(name, remedy, small, tmp_path, monkeypatch):
    flock = fcntl.flock

    def refusing(file, mode):
        if (tmp_path / name).as_posix() in str(getattr(file, "name", "")):
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        flock(file, mode)

    monkeypatch.setattr(fcntl, "flock", refusing)
    with pytest.raises(UserError, match=rf"{name} is on a disk without file locks.*{remedy}"):
        train_here(tmp_path / "run", *small, "compile.enabled=true", f"compile.cache_dir={tmp_path}/cache")


def test_one_role_fills_its_cache_while_the_other_does(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    drafter, target = (CompileCache(CompileSettings(cache_dir=str(tmp_path)), role) for role in ("drafter", "target"))
    with drafter.use(fill=True), drafter.open_lock() as same, target.open_lock() as other:
        assert not files.try_lock(same) and files.try_lock(other)


def test_a_run_of_the_api_stops_by_raising(small, tmp_path):
    settings = api.load_settings(*small, "train.steps=100000", f"output_dir={tmp_path}")

    def ask(step):
        if step == 1:
            pool.submit(ask_to_stop, settings.run_dir)

    with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match="Stopped by request and saved at step") as stop:
        api.train(settings, after_step=ask)
    (checkpoint,) = settings.run_dir.saved_checkpoints()
    assert f"step {checkpoint.step}." in str(stop.value)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("3:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_host_memory_is_the_least_that_a_control_group_allows(groups, limits, tmp_path):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in limits.items()}}.items():
        files.write_text(tmp_path / name, f"{text}\n")
    assert host_memory(tmp_path) == 4096
