"""The train command, with faults put in and its traffic written down. The options are JSON in $PROBE.

record           a folder for each rank's calls to torch.distributed, its memory, and its final weights
calls            false leaves the calls out
slow_rank        this drafter sleeps for slow_s before each row
slow_prepare_s   preparing the data takes this much longer
slow_fetch_s     so does reading the target's weights for the first time, before generation
nan_rows         the target gives NaN for its nth rows, counted from 1; or "all"
no_anchors_rank  this drafter's rows have no usable anchor in step 2
hang_rank        this rank's main thread hangs at its third row, while its heartbeat goes on
oom_rank         this rank runs out of memory at its third row
broken_link      transfers from this rank never start
die_saving       rank 0 kills itself while it writes this step's optimizer state
die_in           a stage and a count: a rank kills itself at that answer, step or decoded prompt
slow_save_s      each file of a checkpoint takes this much longer
hang_saving      writing this step's checkpoint never ends
hang_loading     nor does loading the target
hang_gathering   two drafter ranks each wait for the other's part of a checkpoint
hang_in_target   the all-reduce of a tensor-parallel target never ends
broken_sum       every all-reduce gives a wrong sum
slow_answer_s    each answer takes this much longer
large_segments   even tiny segments are built in another process
hold_segment     the generators never announce this segment
await_stop_at    rank 0 waits at this step until it is asked to stop
"""

import itertools
import json
import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from dflash_ddp import train
from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.runs import checkpoints
from dflash_ddp.training.trainer import Trainer

OPTIONS, RANK = json.loads(os.environ["PROBE"]), int(os.environ.get("RANK", 0))
calls, memory, learners = [], [], set()


def wrap(owner, name, wrapper):
    inner = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(inner, *args, **kwargs))


class Recorded:
    def __init__(self, work, call):
        self.work, self.call = work, call

    def wait(self):
        self.work.wait()
        calls.append(self.call | {"op": f"{self.call['op']} done"})


def recorder(op):
    def record(inner, tensor, *args, **kwargs):
        if op == "isend" and OPTIONS.get("broken_link") == RANK:
            time.sleep(3600)
        peer = args[0] if op in ("isend", "irecv") else None
        call = {"op": op, "peer": peer, "size": tensor.numel(), "thread": threading.current_thread().name}
        calls.append(call)
        work = inner(tensor, *args, **kwargs)
        return Recorded(work, call) if op in ("isend", "irecv") or kwargs.get("async_op") else work

    return record


def each_row(inner, corpus, index, count=itertools.count(1)):  # noqa: B008
    row, nth = inner(corpus, index), next(count)
    if nth == 3 and OPTIONS.get("hang_rank") == RANK:
        time.sleep(3600)
    if nth == 3 and OPTIONS.get("oom_rank") == RANK:
        torch.empty(2**50, device="cuda" if torch.cuda.is_initialized() else "cpu")
    if OPTIONS.get("slow_rank") == RANK:
        time.sleep(OPTIONS["slow_s"])
    if nth == 2 and OPTIONS.get("no_anchors_rank") == RANK:
        row = replace(row, trainable=torch.zeros_like(row.trainable))
    memory.append([psutil.Process().memory_info().rss, torch.cuda.memory_reserved()])
    return row


def features(inner, target, row, out, *more, count=itertools.count()):  # noqa: B008
    inner(target, row, out, *more)
    if memory:  # A row of the corpus, and not the self-check's.
        nth = next(count) + 1
        if OPTIONS["nan_rows"] == "all" or nth in OPTIONS["nan_rows"]:
            out[3, 5] = torch.nan


def save_file(inner, tensors, path):
    inner(tensors, path)
    time.sleep(OPTIONS.get("slow_save_s", 0))
    if path.parent.name == f"step_{OPTIONS.get('hang_saving')}.partial":
        time.sleep(3600)
    if path.parts[-2:] == (f"step_{OPTIONS.get('die_saving')}.partial", "optimizer.safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)


def dying(inner, *args, count=itertools.count(1)):  # noqa: B008
    if next(count) == OPTIONS["die_in"][1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return inner(*args)


def slowly(option, inner, *args):
    time.sleep(OPTIONS[option])
    return inner(*args)


def awaiting_stop(inner, trainer, number):
    while RANK == 0 and number == OPTIONS["await_stop_at"] and not trainer.job.watchdog.stop:
        time.sleep(0.05)
    return inner(trainer, number)


def remember(inner, learner, *args):
    learners.add(learner)
    return inner(learner, *args)


def as_computed(weight):
    """On a GPU, only a matrix's owner has it in float32."""
    return weight.bfloat16().double() if weight.is_cuda else weight.double()


def pacing(inner, dialogue, reply):
    time.sleep(OPTIONS["slow_answer_s"])
    return inner(dialogue, reply)


def holding(inner, settings, number, *more, **options):
    if number == OPTIONS["hold_segment"]:
        time.sleep(3600)
    return inner(settings, number, *more, **options)


def hanging_in_gather(inner, exchange, optimizer):
    exchange.broadcast(torch.zeros(1), 1 - RANK)
    yield from inner(exchange, optimizer)


def main(settings):
    if OPTIONS.get("calls", True):
        collectives = ("all_reduce", "reduce", "all_gather_into_tensor", "broadcast", "barrier")
        for op in ("isend", "irecv", "send", "recv", *collectives):
            wrap(dist, op, recorder(op))
    wrap(Corpus, "row", each_row)
    wrap(Learner, "accumulate", remember)
    wrap(checkpoints, "save_file", save_file)
    if "nan_rows" in OPTIONS:
        from dflash_ddp.target.prefill import Target

        wrap(Target, "features", features)
    if "slow_prepare_s" in OPTIONS:
        from dflash_ddp.stages import prepare

        wrap(prepare, "prepare_corpus", partial(slowly, "slow_prepare_s"))
    if "slow_fetch_s" in OPTIONS:
        from dflash_ddp.stages import check

        wrap(check, "read_vocabulary", partial(slowly, "slow_fetch_s"))
    if "hang_loading" in OPTIONS:
        from dflash_ddp.stages import sources

        wrap(sources, "load_model", lambda *_: time.sleep(3600))
    if "slow_answer_s" in OPTIONS:
        from dflash_ddp.generation.turns import Dialogue

        wrap(Dialogue, "hear", pacing)
    if "hold_segment" in OPTIONS:
        from dflash_ddp.stages import segments

        wrap(segments, "build_segment", holding)
    if "large_segments" in OPTIONS:
        from dflash_ddp.stages import segments

        segments.LARGE_BYTES = 0
    if "hang_gathering" in OPTIONS:
        from dflash_ddp.training.exchange import Exchange

        wrap(Exchange, "whole_state", hanging_in_gather)
    if "hang_in_target" in OPTIONS:
        from dflash_ddp.target.sharding import Sharding

        wrap(Sharding, "_all_reduce", lambda *_: time.sleep(3600))
    if "broken_sum" in OPTIONS:
        wrap(dist, "all_reduce", lambda inner, tensor, **options: inner(tensor.add_(1), **options))
    if "await_stop_at" in OPTIONS:
        wrap(Trainer, "step", awaiting_stop)
    if "die_in" in OPTIONS:
        from dflash_ddp.evaluation import decoding
        from dflash_ddp.generation.journal import AnswerFile

        stages = {
            "generation": (AnswerFile, "write"),
            "training": (Trainer, "step"),
            "evaluation": (decoding, "decode_speculatively"),
        }
        wrap(*stages[OPTIONS["die_in"][0]], dying)
    train.main(settings)
    if "record" in OPTIONS:
        weights = [as_computed(each).sum().item() for learner in learners for each in learner.drafter.parameters()]
        record = {"calls": calls, "memory": memory, "weights": weights}
        Path(OPTIONS["record"], f"rank_{RANK}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    run(main, None, (), Reads(init=True))
