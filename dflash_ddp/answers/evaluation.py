"""Real speculative decoding of a set of prompts, beside plain decoding."""

from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dflash_ddp.answers.results import add_served, drafter_name, is_evaluated, write_evaluation
from dflash_ddp.answers.served import served_acceptance
from dflash_ddp.config import Settings
from dflash_ddp.config.target import DEFAULT_TARGET
from dflash_ddp.console import Progress, log
from dflash_ddp.data.building import prepare_corpus
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.sources import read_conversations
from dflash_ddp.data.template import prompt_ids
from dflash_ddp.decoding.generation import Answer, decode_plainly, decode_speculatively
from dflash_ddp.decoding.sampling import Sampler
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import load_drafter, locate, read_spec
from dflash_ddp.errors import UserError
from dflash_ddp.monitor.serving import write_card
from dflash_ddp.pretrained import load_facts, load_tokenizer
from dflash_ddp.ranks.topology import Launch, claim_device, compute_dtype
from dflash_ddp.target.loading import load_model, stop_token_ids, vocabulary_of

SAMPLES, SAMPLE_PROMPT_TOKENS = 4, 400  # that the report shows


def evaluate(settings: Settings) -> None:
    """The `evaluate` command. Under torchrun, each copy of the target takes a share of the prompts."""
    if settings.evaluate.prompts == 0:
        log.info("evaluate.prompts=0: nothing to evaluate.")
        return
    launch, gpus = Launch.from_environment(), settings.target.gpus
    if launch.world % gpus:
        raise UserError(f"target.gpus={gpus} needs torchrun --nproc_per_node {gpus}, or a multiple; or set it to 1.")
    device = claim_device(settings, launch)
    read_spec(drafter_name(settings), load_facts(settings.target))
    recorded = _recorded(settings)
    if recorded.get("target", settings.target.name) != settings.target.name:
        log.warning(f"The drafter was trained for {recorded['target']}, not for target.name={settings.target.name}.")
    if settings.data.thinking is None:
        settings.data.thinking = recorded.get("thinking")
    settings.data.template_kwargs = (recorded.get("template_kwargs") or {}) | settings.data.template_kwargs
    prompts = evaluation_prompts(settings)
    if not prompts:
        raise UserError("There are no held-out conversations to evaluate on; set evaluate.path to a file of prompts.")
    served = served_acceptance(settings, prompts) if settings.evaluate.url and launch.rank == 0 else None
    # The server may hold the GPU, so our own figure is taken from the last evaluation when that asked the same.
    if not (settings.evaluate.url and is_evaluated(settings, prompts)):
        log.info(f"Evaluating {drafter_name(settings)} with {settings.target.name} on {len(prompts)} prompts")
        results = _evaluate_together(settings, device, prompts, launch)
        if launch.rank == 0:
            write_evaluation(settings, prompts, results)
    if served:
        add_served(settings, served)
    if launch.rank == 0 and recorded and not settings.drafter.path:
        write_card(settings)


def _evaluate_together(
    settings: Settings, device: torch.device, prompts: list[list[int]], launch: Launch
) -> list[dict]:
    if launch.world == 1:
        return evaluate_share(settings, device, prompts)
    gpus = settings.target.gpus
    dist.init_process_group("gloo")
    group = dist.new_subgroups(gpus, backend="nccl" if device.type == "cuda" else "gloo")[0] if gpus > 1 else None
    shares: list[Any] = [None] * launch.world
    mine = evaluate_share(settings, device, prompts, launch.rank // gpus, launch.world // gpus, group)
    dist.all_gather_object(shares, mine)
    dist.destroy_process_group()
    return [result for share in shares[::gpus] for result in share]


def _recorded(settings: Settings) -> dict[str, Any]:
    return read_provenance(locate(drafter_name(settings), weights=False))


def use_recorded_target(settings: Settings, given: list[str]) -> None:
    """For a user who named no target: take the one that the export was trained for."""
    if "target.name" in given or "target" not in (recorded := _recorded(settings)):
        return
    named_after_default = settings.drafter.path and settings.run_dir == Settings().run_dir
    settings.target.name = recorded["target"]
    settings.target.revision = settings.target.revision or recorded.get("revision")
    if named_after_default:
        settings.output_dir = None  # The result belongs under this target's name.


def evaluation_prompts(settings: Settings, corpus: Corpus | None = None) -> list[list[int]]:
    count, path = settings.evaluate.prompts, settings.evaluate.path
    has_corpus = settings.data.path is not None or settings.target.name == DEFAULT_TARGET
    if count == 0 or (path is None and not has_corpus):
        return []
    tokenizer = load_tokenizer(settings.target)
    if path is None:
        return (corpus or prepare_corpus(settings, tokenizer)).held_out_prompts()[:count]
    try:
        found = (_prompt_of(chat, tokenizer, settings) for chat in read_conversations(path, settings.data))
        prompts = list(islice(filter(None, found), count))
    except UserError as error:
        raise UserError(f"evaluate.path: {error}") from error
    if not prompts:
        raise UserError(f"evaluate.path={path} holds no prompt: it needs conversations with a user's message.")
    return prompts


def _prompt_of(chat: Conversation, tokenizer: Any, settings: Settings) -> list[int]:
    """The conversation through its last question. Of several questions in a row, only the first can be asked."""
    roles = [message["role"] for message in chat.messages]
    ends = [index + 1 for index, role in enumerate(roles) if role == "user" and roles[index - 1 : index] != ["user"]]
    return prompt_ids(tokenizer, chat.messages[: ends[-1]], chat.tools, settings.data) if ends else []


def evaluate_share(
    settings: Settings,
    device: torch.device,
    prompts: list[list[int]],
    share: int = 0,
    shares: int = 1,
    group: dist.ProcessGroup | None = None,
) -> list[dict]:
    """One result for each of prompts[share::shares]. All ranks of `group` call it alike."""
    numbers, keys = range(share, len(prompts), shares), settings.evaluate
    if not numbers:
        return []
    facts, tokenizer = load_facts(settings.target), load_tokenizer(settings.target)
    drafter = load_drafter(drafter_name(settings), facts, device, compute_dtype(device))
    model = load_model(settings.target, device, group)
    vocabulary, stops = vocabulary_of(model, facts), stop_token_ids(model, tokenizer)

    def both_ways(number: int, limit: int) -> tuple[Answer, Answer]:
        seed = int(np.random.SeedSequence([settings.seed, number]).generate_state(1)[0])
        sampler = Sampler(keys.temperature, keys.top_p, keys.top_k, torch.Generator(device).manual_seed(seed))
        drafted = decode_speculatively(model, drafter, vocabulary, prompts[number], limit, stops, sampler)
        return drafted, decode_plainly(model, prompts[number], limit, stops, sampler)

    both_ways(numbers[0], limit=drafter.spec.block_size + 1 if device.type == "cuda" else 2)  # First calls are slow.
    results, progress = [], Progress("Decoded" if shares == 1 else "Decoded by the first target:", len(numbers))
    for number in numbers:
        drafted, plain = both_ways(number, keys.max_new_tokens)
        results.append(
            {
                "prompt": number,
                "device": device.type,
                "drafts": drafter.spec.drafts,
                "rounds": drafted.rounds,
                "seconds": drafted.seconds,
                "plain_tokens": sum(plain.rounds),
                "plain_seconds": plain.seconds,
                "identical": drafted.tokens == plain.tokens,
                "sample": _sample(tokenizer, prompts[number], drafted) if number < SAMPLES else None,
            }
        )
        progress.advance()
    return results


def _sample(tokenizer: Any, prompt: list[int], answer: Answer) -> dict[str, Any]:
    """The answer in pieces, each with whether it was drafted. A character may span two tokens, so prefixes are cut."""
    text, pieces, tokens, start = tokenizer.decode(answer.tokens), [], 0, 0
    for drafted, run in groupby(answer.drafted):
        tokens += len(list(run))
        end = max(start, len(tokenizer.decode(answer.tokens[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}")))
        pieces.append((text[start:end], drafted))
        start = end
    return {"prompt": tokenizer.decode(prompt[-SAMPLE_PROMPT_TOKENS:]), "answer": pieces}
