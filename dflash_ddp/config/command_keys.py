"""The keys that belong to one command each."""

import re
from dataclasses import dataclass
from typing import Any

from dflash_ddp.config.keys import key
from dflash_ddp.core.errors import UserError

DECODED_TOKENS = 128  # of each answer that evaluate.decoded counts


@dataclass
class PrepareSettings:
    show: int = key(0, "Print this many sequences with the trained span marked.", least=0)
    out: str | None = key(None, "Write input_ids and loss_mask of each sequence to this JSON Lines file.")


@dataclass
class RegenerateSettings:
    out: str | None = key(None, "The JSON Lines file to write, or to go on with. Unset in train: in output_dir.")
    share: float | None = key(
        None,
        "The share of the answered conversations that get the target's answers. Unset: all, but none in train.",
        least=0,
        most=1,
    )
    in_train: bool | None = key(
        None, "Whether train generates first. Unset: if any prompt has no answer. Giving a share turns it on."
    )
    engine: str = key(
        "auto",
        "What generates, unless url is set. auto is vllm where that is installed and faster.",
        among=("auto", "transformers", "vllm"),
    )
    precision: str = key("bf16", "Of the target's weights and KV cache while it generates.", among=("bf16", "fp8"))
    vllm_args: list[str] = key([], "Further arguments for each vllm serve. They override ours.")
    vllm_concurrency: int = key(256, "Requests in flight to each vLLM server that is started for you.", least=1)
    max_new_tokens: int = key(2048, "Longest answer in tokens.", least=1)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    top_p: float = key(1.0, "Nucleus sampling: keep the top tokens with this much probability.", above=0, most=1)
    top_k: int = key(0, "Sample from this many tokens; 0 is all.", least=0)
    batch_size: int = key(0, "Answers that a process generates at once through transformers; 0 is by memory.", least=0)
    url: Any = key(None, "An OpenAI-compatible server, or a list of them. Unset: load the target here.")
    model: str | None = key(None, "The name under which the servers know the target. Unset: target.name.")
    concurrency: int = key(64, "Requests in flight, over all servers in url.", least=1)
    timeout_s: float = key(900.0, "How long to wait for an answer from a server that shows no progress.", above=0)
    retries: int = key(12, "Further tries of a failed request, after pauses that double up to 30 s.", least=0)


@dataclass
class EvaluateSettings:
    name: str | None = key(None, "The result is kept as evaluations/NAME.json. Unset: named by drafter and data.")
    suites: list[str] = key([], "Standard benchmarks: any of gsm8k, math500, humaneval, mbpp, mt_bench.")
    suite_dir: str | None = key(None, "A folder with a file for each suite, such as gsm8k.jsonl. Unset: the hub.")
    path: Any = key(None, "Prompts, in any form that data.path takes. Unset, and no suites: the held-out ones.")
    group_by: str | None = key(None, "The column of evaluate.path that holds the category. Unset: category, if any.")
    prompts: int = key(16, "Conversations from each suite, with all their turns; 0 skips evaluation.", least=0)
    max_new_tokens: int = key(128, "Longest answer in tokens.", least=2)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    top_p: float = key(1.0, "Nucleus sampling: keep the top tokens with this much probability.", above=0, most=1)
    top_k: int = key(0, "Sample from this many tokens; 0 is all.", least=0)
    drafts: list[int] = key([1, 2, 3, 5, 7, 11, 15], "Numbers of draft tokens to score, beside the whole block's.")
    decoded: int = key(4, "Prompts that are also really decoded, with the drafter and without, as a check.", least=0)
    url: str | None = key(None, "A vLLM, SGLang or llama.cpp server with the drafter, to be counted and timed.")
    variant: str | None = key(None, "Your name for what evaluate.url's server adds to the printed command, as in fp8.")
    baseline_url: str | None = key(None, "A server of the same engine without a drafter, to be timed.")
    concurrency: list[int] = key([1, 4, 16], "Requests in flight at which a server is timed; [] only counts.")
    requests_per_client: int = key(8, "A timing sends this many requests for each one in flight.", least=1)

    def check(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w .,=+-]{0,59}", self.name):
            raise UserError(
                f"evaluate.name={self.name} cannot name a file: use up to 60 letters, digits, spaces and _.,=+-, "
                "starting with a letter or digit."
            )
        for name, numbers in (("drafts", self.drafts), ("concurrency", self.concurrency)):
            if not all(1 <= number <= 1024 for number in numbers):
                raise UserError(f"evaluate.{name}={numbers} is not possible: each must be from 1 to 1024.")
        if self.group_by is not None and self.path is None:
            raise UserError("evaluate.group_by names a column of evaluate.path, which is not set.")


@dataclass
class ExportSettings:
    checkpoint: str | None = key(None, "A checkpoint's folder, name or step, or best. Unset: the newest intact one.")


@dataclass
class PlanSettings:
    gpus: int = key(8, "GPUs in the job, over all nodes.", least=1)
    nodes: int | None = key(None, "Nodes in the job; when set, it overrides gpus.", least=1)
    gpus_per_node: int = key(8, "GPUs in one node.", least=1)
    tokens: float | None = key(None, "Tokens in the data set. Unset: those of data.path.", above=0)
    answer_tokens: int = key(512, "Assumed length of an answer that is yet to be generated.", least=1)
    gpu_hours: float | None = key(None, "A budget, to be spent on conversations and epochs.", above=0)
    link_gb_s: float = key(50.0, "Assumed speed between two GPUs of a node, in GB/s.", above=0)
    network_gb_s: float = key(20.0, "Assumed speed between GPUs of two nodes, in GB/s.", above=0)
    disk_gb_s: float = key(3.0, "Assumed speed of the disk that holds stored hidden states, in GB/s.", above=0)
    server_gb_s: float = key(0.7, "Assumed speed at which one vLLM server hands out hidden states, in GB/s.", above=0)


@dataclass
class BenchSettings:
    only: list[str] | None = key(None, "The benchmarks to run. Unset: all that use the GPU.")
    repeats: int = key(5, "Timed runs of each measurement.", least=1)


@dataclass
class ReportSettings:
    compare: list[str] = key([], "The output_dir of other runs, to draw beside this one.")
