"""The `check` command: try what a run needs of a cluster, and give the remedy for each fault."""

import os
import platform
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from dflash_ddp import __version__
from dflash_ddp.config import Settings
from dflash_ddp.core.compile_cache import CompileCache
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.devices import GIB
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears, try_lock, writing
from dflash_ddp.distributed.groups import check_links, hides_its_address, make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.features.routing import Routing
from dflash_ddp.planning.memory import optimizer_bytes
from dflash_ddp.planning.sizes import planned_spec

PATIENCE_S = 65  # for a link, and for a folder: NFS may take a minute to show a new one
SLOW_GB_S = 2  # Between GPUs, under this a link is plain TCP, or goes through the host.
RANK_BYTES = 4 * GIB  # of host memory, for torch, NCCL and the compiler: a round figure
SLURM_WARNING_S = 300  # how long before the time limit launch/slurm.sh asks for a signal
TORCHRUN_GRACE_S = 30
# The trial of a disk writes in pieces, and ends at whichever of its two limits comes first.
TRIAL_S = 3
TRIAL_BYTES = 2**30
PIECE = 2**24


class Findings:
    """Every rank has one. Rank 0 prints each line at once, so that a hang in a later check loses none."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.failed = 0
        self._trials = 0

    def ok(self, topic: str, found: str) -> None:
        log.info(f"ok   {topic}: {found}.")

    def warn(self, topic: str, found: str, remedy: str) -> None:
        log.info(f"WARN {topic}: {found}. {remedy}")

    def fail(self, topic: str, found: str, remedy: str) -> None:
        self.failed += 1
        log.info(f"FAIL {topic}: {found}. {remedy}")

    def fail_if(self, is_fault: bool, topic: str, found: str, remedy: str) -> None:
        if is_fault:
            self.fail(topic, found, remedy)
        else:
            self.ok(topic, found)

    def warn_if(self, is_doubtful: bool, topic: str, found: str, remedy: str) -> None:
        if is_doubtful:
            self.warn(topic, found, remedy)
        else:
            self.ok(topic, found)

    def on_each_node(self, topic: str, trial: Callable[[], object]) -> list:
        """Return what `trial` gives on each node's first rank. A UserError there counts as a fault, and gives None."""
        self._trials += 1
        own = None
        if self.job.launch.local_rank == 0:
            self.job.watchdog.enter(f"checking {topic}", "slow")
            try:
                own = [trial(), ""]
            except UserError as error:
                own = [None, str(error)]
        results = [result for result in self.job.gather(f"check {self._trials}", own) if result]
        for node, (_, fault) in enumerate(results):
            if fault:
                self.fail(topic, f"on node {node}", fault)
        return [result for result, _ in results]


def check_cluster(settings: Settings) -> None:
    launch = Launch.from_environment()
    patience_s = min(PATIENCE_S, settings.distributed.timeout_s)
    spec = planned_spec(settings)
    weight_bytes = 4 * parameter_count(spec, settings.train)
    checkpoint = weight_bytes + optimizer_bytes(settings, spec)
    quick = settings.with_values({"distributed.timeout_s": patience_s, "distributed.idle_s": 2 * patience_s})
    with join(quick, launch, "checking", "Free its GPU", owns_process=True) as job:
        findings = Findings(job)
        split = Split.choose(settings, launch.world, job.nodes)
        log.info(f"dflash_ddp {__version__}, for {settings.target.name} with recipe {settings.recipe}")
        descriptions = findings.on_each_node("the node", partial(describe_node, job.device, launch.local_world))
        for node, description in enumerate(descriptions):
            log.info(f"Node {node}: {description}")
        _check_memory(findings, checkpoint)
        _check_compile_cache(findings, settings)
        _check_folder(findings, "output_dir", settings.run_dir.path, patience_s, checkpoint, settings.checkpoint.keep)
        if settings.data.cache_dir:
            _check_folder(findings, "data.cache_dir", Path(settings.data.cache_dir).expanduser(), patience_s)
        _check_links(findings, Routing(split), weight_bytes)
        failed = job.gather("the findings", findings.failed)[0]
        if failed:
            raise UserError(f"{failed} of the checks failed; each line that starts with FAIL has the remedy.")
        log.info("No check failed.")


def _check_memory(findings: Findings, checkpoint: float) -> None:
    job = findings.job
    for node, has in enumerate(findings.on_each_node("host memory", host_memory)):
        needs: float = job.nodes[node] * RANK_BYTES if job.device.type == "cuda" else 0
        if node == 0:  # The first node holds a checkpoint while it is written.
            needs += checkpoint
        found = f"node {node} has {has / GIB:,.0f} GiB, and needs about {needs / GIB:.3g}"
        remedy = "Ask for all of the node's memory, as sbatch --mem=0 does, or raise the container's limit."
        findings.fail_if(has < needs, "Host memory", found, remedy)


def _check_compile_cache(findings: Findings, settings: Settings) -> None:
    def usable() -> bool:
        CompileCache(settings.compile).open_lock().close()
        return True

    if all(findings.on_each_node("Compile cache", usable)):
        findings.ok("Compile cache", "every node can write and lock it")


@contextmanager
def _scratch(findings: Findings, key: str, folder: Path) -> Iterator[Path | None]:
    """Yield a new folder that the first node makes inside `folder`, or None if it cannot be made."""

    def make() -> str | None:
        with writing(folder, f"Fix that or choose another {key}"):
            folder.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=".check-", dir=folder)).name if findings.job.rank == 0 else None

    name = findings.on_each_node(key, make)[0]
    try:
        yield name and folder / name
    finally:
        if name and findings.job.rank == 0:
            shutil.rmtree(folder / name, ignore_errors=True)


def _check_folder(
    findings: Findings, key: str, folder: Path, patience_s: float, checkpoint: float = 0, keep: int = 0
) -> None:
    with _scratch(findings, key, folder) as scratch:
        if not scratch:
            return
        seen = findings.on_each_node(key, partial(appears, scratch, patience_s))
        remedy = "Put it on a disk that all nodes mount, at the same path."
        if blind := [str(node) for node, sees in enumerate(seen) if not sees]:
            found = f"node {', '.join(blind)} does not see what the first node writes to {folder}"
            findings.fail(key, found, remedy)
        else:
            findings.ok(key, f"every node sees {folder}")
            _check_locks(findings, key, scratch / "lock")
        if checkpoint and findings.job.rank == 0:
            _check_disk(findings, scratch / "trial", checkpoint, keep)


def _check_locks(findings: Findings, key: str, path: Path) -> None:
    """The first node takes a lock, and then each node tries to take it too. Some disks lock only within a node."""
    with ExitStack() as held:

        def take() -> bool:
            with writing(path):
                return try_lock(held.enter_context(path.open("a")), remedy=f"Choose another {key}")

        if not findings.on_each_node("Locks", lambda: findings.job.rank == 0 and take())[0]:
            return
        taken = findings.on_each_node("Locks", take)
    if any(taken):
        remedy = "Two jobs could spoil one run. Mount NFS without local_lock, or Lustre with flock."
        findings.fail("Locks", f"those in {key} do not hold between nodes", remedy)
    elif None not in taken:
        findings.ok("Locks", f"those in {key} hold on every node")


def _check_disk(findings: Findings, path: Path, checkpoint: float, keep: int) -> None:
    findings.job.watchdog.enter("checking the disk", "slow")
    free = shutil.disk_usage(path.parent).free
    needed = (keep + 2) * checkpoint
    found = f"{free / GIB:,.0f} GiB are free, and checkpoints take up to {needed / GIB:.3g}"
    findings.fail_if(free < needed, "Disk space", found, "Free some, or lower checkpoint.keep.")
    with writing(path):
        speed = write_speed(path)
    seconds = checkpoint / speed
    found = f"{speed / 1e9:.2g} GB/s, so a checkpoint of {checkpoint / GIB:.3g} GiB takes {seconds:.2g} s"
    if seconds > SLURM_WARNING_S / 2:  # A stop may have to wait for the checkpoint before.
        remedy = f"Choose a faster disk, or an earlier warning: sbatch --signal=B:USR1@{3 * seconds:.0f}."
        findings.warn("Disk speed", found, remedy)
    else:
        remedy = "Plain torchrun would cut that short after a signal. Stop with python -m dflash_ddp.stop."
        findings.warn_if(seconds > TORCHRUN_GRACE_S / 2, "Disk speed", found, remedy)


def _check_links(findings: Findings, routing: Routing, gradient_bytes: int) -> None:
    """A link that stalls or damages data ends the check, with the message that a run would give."""
    job = findings.job
    split = routing.split
    on_gpu = job.device.type == "cuda"
    pairs = routing.pairs()
    speeds = check_links(job, make_groups(job, split, pairs), pairs, 2**28 if on_gpu else 2**22)
    between = "Check NCCL_SOCKET_IFNAME and NCCL_IB_HCA; NCCL_DEBUG=INFO shows whether NET/IB or NET/Socket is used."
    within = "Check nvidia-smi topo -m, NCCL_P2P_DISABLE, and a container's --shm-size."
    for crosses, where, remedy in ((False, "within nodes", within), (True, "between nodes", between)):
        rates = {(a, b): rate for (a, b), rate in speeds.links.items() if crosses == (job.node_of[a] != job.node_of[b])}
        if not rates:
            continue
        slowest = min(rates, key=rates.__getitem__)
        working = "1 works" if len(rates) == 1 else f"{len(rates)} work"
        found = (
            f"{working}, at {rates[slowest]:.2g} to {max(rates.values()):.2g} GB/s; "
            f"the slowest is from rank {slowest[0]} to rank {slowest[1]}"
        )
        findings.warn_if(on_gpu and rates[slowest] < SLOW_GB_S, f"Links {where}", found, remedy)
    if speed := speeds.all_reduce:
        seconds = gradient_bytes / speed / 1e9
        found = f"{split.drafters} drafters sum {speed:.2g} GB/s, so a step's gradient takes {seconds:.2g} s"
        findings.warn_if(on_gpu and speed < SLOW_GB_S, "All-reduce", found, between if len(job.nodes) > 1 else within)


def describe_node(device: torch.device, ranks: int) -> str:
    """Return a line for a bug report. Of the environment, it shows only the variables of NCCL and gloo."""
    host = socket.gethostname()
    if hides_its_address():
        host += " (resolves to loopback)"
    parts = [host, platform.platform(terse=True), f"Python {platform.python_version()}"]
    parts += [f"{name} {version(name)}" for name in ("torch", "transformers")]
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        parts += [f"CUDA {torch.version.cuda}", f"NCCL {nccl}", torch.cuda.get_device_name()]
    parts += [f"{counted(ranks, 'rank')} on {device.type}", counted(len(os.sched_getaffinity(0)), "core")]
    parts += [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(("NCCL_", "GLOO_"))]
    return ", ".join(parts)


def host_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process may use: the machine's free memory, or the least limit of its cgroups."""
    limits = [psutil.virtual_memory().available]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "":  # cgroups version 2
            mount = root / "sys/fs/cgroup"
            name = "memory.max"
        elif controllers == "memory":
            mount = root / "sys/fs/cgroup/memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # The file may be missing, or say "max".
                limits.append(int((mount / folder.relative_to("/") / name).read_text()))
    return min(limits)


def write_speed(path: Path) -> float:
    """Return the bytes a second that reach the disk itself, past any cache."""
    piece = os.urandom(PIECE)
    most_bytes = min(TRIAL_BYTES, shutil.disk_usage(path.parent).free / 4)
    started = time.perf_counter()
    with path.open("wb", buffering=0) as file:
        while True:
            for _ in range(4):
                file.write(piece)
            os.fsync(file.fileno())
            seconds = time.perf_counter() - started
            if file.tell() >= most_bytes or seconds >= TRIAL_S:
                return file.tell() / seconds
