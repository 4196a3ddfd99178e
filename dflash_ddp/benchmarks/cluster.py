"""The `check` command: what a run needs of a cluster, tried as the run would, and each fault with its remedy."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from dflash_ddp import __version__
from dflash_ddp.benchmarks import machine
from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears, try_lock, writing
from dflash_ddp.distributed.groups import check_links, make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.features.routing import Routing
from dflash_ddp.planning.memory import GIB, optimizer_bytes
from dflash_ddp.planning.shapes import planned_spec
from dflash_ddp.training.compile_cache import CompileCache

PATIENCE_S = 65  # for a link, and for a folder: NFS may take a minute to show a new one
SLOW_GB_S = 2  # Between GPUs, under this a link is plain TCP, or goes through the host.
RANK_BYTES = 4 * GIB  # of host memory, for torch, NCCL and the compiler: a round figure
SLURM_WARNING_S, TORCHRUN_GRACE_S = 300, 30


class Findings:
    """Every rank has one. Rank 0 prints each line at once, so that a hang in a later check loses none."""

    def __init__(self, job: Job) -> None:
        self.job, self.failed, self._trials = job, 0, 0

    def say(self, topic: str, found: str, remedy: str = "", mark: str = "FAIL") -> None:
        """With a remedy, it is a fault."""
        self.failed += bool(remedy) and mark == "FAIL"
        log.info(f"{mark if remedy else 'ok':<5}{topic}: {found}. {remedy}".rstrip())

    def on_each_node(self, topic: str, trial: Callable[[], object]) -> list:
        """What it gives on each node's first rank. A UserError there becomes a fault here, and gives None."""
        found, self._trials = None, self._trials + 1
        if self.job.launch.local_rank == 0:
            self.job.watchdog.enter(f"checking {topic}", "slow")
            try:
                found = [trial(), ""]
            except UserError as error:
                found = [None, str(error)]
        results = list(filter(None, self.job.gather(f"check {self._trials}", found)))
        for node, (_, fault) in enumerate(results):
            if fault:
                self.say(topic, f"on node {node}", fault)
        return [result for result, _ in results]


def check_cluster(settings: Settings) -> None:
    launch, patience_s = Launch.from_environment(), min(PATIENCE_S, settings.distributed.timeout_s)
    spec = planned_spec(settings)
    checkpoint = 4 * parameter_count(spec, settings.train) + optimizer_bytes(settings, spec)
    quick = settings.with_values({"distributed.timeout_s": patience_s, "distributed.idle_s": 2 * patience_s})
    with join(quick, launch, "checking", "Free its GPU", owns_process=True) as job:
        findings, split = Findings(job), Split.choose(settings, launch.world, job.nodes)
        log.info(f"dflash_ddp {__version__}, for {settings.target.name} with recipe {settings.recipe}")
        for node, line in enumerate(
            findings.on_each_node("the node", partial(machine.described, job.device, launch.local_world))
        ):
            log.info(f"Node {node}: {line}")
        _check_memory(findings, checkpoint)
        _check_compile_cache(findings, settings)
        _check_folder(findings, "output_dir", settings.run_dir.path, patience_s, checkpoint, settings.checkpoint.keep)
        if settings.data.cache_dir:
            _check_folder(findings, "data.cache_dir", Path(settings.data.cache_dir).expanduser(), patience_s)
        _check_links(findings, Routing(split), 4 * parameter_count(spec, settings.train))
        if failed := job.gather("the findings", findings.failed)[0]:
            raise UserError(f"{failed} of the checks failed; each line that starts with FAIL has the remedy.")
        log.info("No check failed.")


def _check_memory(findings: Findings, checkpoint: float) -> None:
    """The first node holds a checkpoint while it is written."""
    job = findings.job
    for node, has in enumerate(findings.on_each_node("host memory", machine.host_memory)):
        needs = job.nodes[node] * RANK_BYTES * (job.device.type == "cuda") + checkpoint * (node == 0)
        remedy = "Ask for all of the node's memory, as sbatch --mem=0 does, or raise the container's limit."
        found = f"node {node} has {has / GIB:,.0f} GiB, and needs about {needs / GIB:.3g}"
        findings.say("Host memory", found, remedy * (has < needs))


def _check_compile_cache(findings: Findings, settings: Settings) -> None:
    def usable() -> bool:
        CompileCache(settings.compile).open_lock().close()
        return True

    if all(findings.on_each_node("Compile cache", usable)):
        findings.say("Compile cache", "every node can write and lock it")


@contextmanager
def _scratch(findings: Findings, key: str, folder: Path) -> Iterator[Path | None]:
    """A new folder of the first node's, beside any run that is there. None if it cannot be made."""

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
            findings.say(key, f"node {', '.join(blind)} does not see what the first node writes to {folder}", remedy)
        else:
            findings.say(key, f"every node sees {folder}")
            _check_locks(findings, key, scratch / "lock")
        if checkpoint and findings.job.rank == 0:
            _check_disk(findings, scratch / "trial", checkpoint, keep)


def _check_locks(findings: Findings, key: str, path: Path) -> None:
    """The first node takes one, and then each tries to. Some disks lock only within a node."""
    with ExitStack() as held:

        def take() -> bool:
            with writing(path):
                return try_lock(held.enter_context(path.open("a")), remedy=f"Choose another {key}")

        if not findings.on_each_node("Locks", lambda: findings.job.rank == 0 and take())[0]:
            return
        taken = findings.on_each_node("Locks", take)
    if any(taken):
        remedy = "Two jobs could spoil one run. Mount NFS without local_lock, or Lustre with flock."
        findings.say("Locks", f"those in {key} do not hold between nodes", remedy)
    elif None not in taken:
        findings.say("Locks", f"those in {key} hold on every node")


def _check_disk(findings: Findings, path: Path, checkpoint: float, keep: int) -> None:
    findings.job.watchdog.enter("checking the disk", "slow")
    free, needed = shutil.disk_usage(path.parent).free, (keep + 2) * checkpoint
    found = f"{free / GIB:,.0f} GiB are free, and checkpoints take up to {needed / GIB:.3g}"
    findings.say("Disk space", found, "Free some, or lower checkpoint.keep." * (free < needed))
    with writing(path):
        speed = machine.write_speed(path)
    seconds = checkpoint / speed
    found = f"{speed / 1e9:.2g} GB/s, so a checkpoint of {checkpoint / GIB:.3g} GiB takes {seconds:.2g} s"
    if seconds > SLURM_WARNING_S / 2:  # A stop may have to wait for the checkpoint before.
        remedy = f"Choose a faster disk, or an earlier warning: sbatch --signal=B:USR1@{3 * seconds:.0f}."
        findings.say("Disk speed", found, remedy, "WARN")
    else:
        remedy = "Plain torchrun would cut that short after a signal. Stop with python -m dflash_ddp.stop."
        findings.say("Disk speed", found, remedy * (seconds > TORCHRUN_GRACE_S / 2), "WARN")


def _check_links(findings: Findings, routing: Routing, gradient: int) -> None:
    """A link that stalls or damages data ends the check, with the message that a run would give."""
    job, split = findings.job, routing.split
    on_gpu, pairs = job.device.type == "cuda", routing.pairs()
    speeds = check_links(job, split, make_groups(job, split, pairs), pairs, 2**28 if on_gpu else 2**22)
    between = "Check NCCL_SOCKET_IFNAME and NCCL_IB_HCA; NCCL_DEBUG=INFO shows whether NET/IB or NET/Socket is used."
    within = "Check nvidia-smi topo -m, NCCL_P2P_DISABLE, and a container's --shm-size."
    for crosses, where, remedy in ((False, "within nodes", within), (True, "between nodes", between)):
        rates = {(a, b): rate for (a, b), rate in speeds.links.items() if crosses == (job.node_of[a] != job.node_of[b])}
        if rates:
            slowest = min(rates, key=rates.__getitem__)
            found = f"{len(rates)} work, at {rates[slowest]:.2g} to {max(rates.values()):.2g} GB/s"
            found += f"; the slowest is from rank {slowest[0]} to rank {slowest[1]}"
            findings.say(f"Links {where}", found, remedy * (on_gpu and rates[slowest] < SLOW_GB_S), "WARN")
    if speeds.all_reduce:
        seconds, remedy = gradient / speeds.all_reduce / 1e9, between if len(job.nodes) > 1 else within
        found = (
            f"{split.drafters} drafters sum {speeds.all_reduce:.2g} GB/s, so a step's gradient takes {seconds:.2g} s"
        )
        findings.say("All-reduce", found, remedy * (on_gpu and speeds.all_reduce < SLOW_GB_S), "WARN")
