"""The target's self-check on a few prompts, so that a target which cannot be trained for costs no generation.

Training starts with the same check on the answers. On the fast path it then finds its graphs in the compile cache.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np
from torch.distributed import ProcessGroup

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import compute_dtype, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config, load_facts
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.sources import data_path, read_conversations
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.checking import OTHER_VOCABULARY, PASSED, SAMPLES
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.identity import TargetIdentity, identify
from dflash_ddp.target.layer_check import MOST_TOKENS
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.weights import read_vocabulary
from dflash_ddp.training.compile_cache import compiling, forgetting_graphs
from dflash_ddp.training.run_plan import require_first_nodes_target
from dflash_ddp.training.target_start import self_check

_TOPIC = "the self-check before generating"


def rehearse(job: Job, settings: Settings, spec: DrafterSpec, tokenizer: Any) -> None:
    """On rank 0, while the others `help_rehearse`. The target is pinned."""
    log.info("Checking the target before it answers the prompts.")
    told = {
        "target": asdict(identify(settings.target)),
        "vocabulary": read_vocabulary(settings.target, load_facts(settings.target)).checksum(),
        "layers": spec.feature_layout(settings.train.loss, compute_dtype(job.device)).layers,
        "samples": _samples(settings, tokenizer, spec.vocab_size),
    }
    job.post(_TOPIC, told)
    _take_part(job, settings, told, replica=None)
    if not settings.features.external:
        log.info(f"{PASSED} Generation can begin.")


def rehearse_nothing(job: Job) -> None:
    job.post(_TOPIC, None)


def help_rehearse(job: Job, settings: Settings, replica: ProcessGroup | None) -> None:
    (told,) = job.read(_TOPIC, [0])
    if told:
        _take_part(job, settings, told, replica)


def _take_part(job: Job, settings: Settings, told: dict[str, Any], replica: ProcessGroup | None) -> None:
    """Each node compares its copy of the target's files with the first node's, and one replica runs the check."""
    identity, split = TargetIdentity(**told["target"]), Split.choose(settings, job.launch.world, job.nodes)
    settings = replace(settings, target=replace(settings.target, revision=identity.commit))
    job.watchdog.enter("checking the target's files", "slow")
    require_first_nodes_target(job, identity, settings.target)
    if split.has_target and job.rank in split.replica_of(split.senders[0]):
        with forgetting_graphs(settings.compile):
            _check_target(job, settings, told, replica)
        free_memory()
    job.gather(f"the end of {_TOPIC}")


def _check_target(job: Job, settings: Settings, told: dict[str, Any], replica: ProcessGroup | None) -> None:
    on_fast_path = not why_not_fast(load_config(settings.target), settings, job.device)
    job.watchdog.enter("loading the target", "slow")
    model = load_model(settings.target, job.device, replica, on_fast_path)
    samples = [(np.array(ids), np.zeros(len(ids), bool)) for ids in told["samples"]]
    with compiling(settings.compile, "target") if on_fast_path else nullcontext():
        _, vocabulary = self_check(job, settings, model, samples, told["layers"], on_fast_path)
    if job.launch.world > 1 and vocabulary.checksum() != told["vocabulary"]:  # Drafter ranks read it from the files.
        raise UserError(OTHER_VOCABULARY)


def _samples(settings: Settings, tokenizer: Any, vocab_size: int) -> list[list[int]]:
    """The first prompts, and the same tokens once more at the length that a prompt and its answer may reach."""
    template = template_of(tokenizer, settings.data)
    most = min(settings.data.max_length, load_facts(settings.target).max_positions)

    def prompts() -> Iterator[list[int]]:
        for chat in read_conversations(data_path(settings), settings.data, quiet=True):
            roles = [message["role"] for message in chat.messages]
            if "user" in roles:
                opening = chat.messages[: roles.index("user") + 1]
                with suppress(Unusable):
                    yield prompt_ids(template.given(chat.variables), opening, chat.tools, most)

    # Where the data's only usable records are plain text or tokens, any ids will do for the check.
    first = list(islice(prompts(), SAMPLES)) or [list(range(min(16, most)))]
    if max(map(max, first)) >= vocab_size:
        raise UserError(f"The target's tokenizer gives ids past its {vocab_size} embeddings; check target.name.")
    length = min(max(map(len, first)) + settings.regenerate.max_new_tokens, most, MOST_TOKENS)
    return [*first, np.resize(np.concatenate(first), length).tolist()]
