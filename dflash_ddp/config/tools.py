"""The keys of the smaller commands."""

from dataclasses import dataclass

from dflash_ddp.config.keys import key


@dataclass
class ExportSettings:
    checkpoint: str | None = key(None, "A checkpoint's folder, name or step, or best. Unset: the newest whole one.")


@dataclass
class PlanSettings:
    gpus: int = key(8, "GPUs in the job, over all nodes.", least=1)
    nodes: int | None = key(None, "Nodes in the job; when set, it outranks gpus.", least=1)
    gpus_per_node: int = key(8, "GPUs in one node.", least=1)
    tokens: float | None = key(None, "Tokens in the data set. Unset: those of data.path.", above=0)
    link_gb_s: float = key(50.0, "Assumed speed between two GPUs of a node, in GB/s.", above=0)
    network_gb_s: float = key(20.0, "Assumed speed between GPUs of two nodes, in GB/s.", above=0)


@dataclass
class BenchSettings:
    only: list[str] | None = key(None, "The benchmarks to run. Unset: all that use the GPU.")
    repeats: int = key(5, "Timed runs of each measurement.", least=1)


@dataclass
class ReportSettings:
    compare: list[str] = key([], "The output_dir of other runs, to draw beside this one.")
