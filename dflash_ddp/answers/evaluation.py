"""Real speculative decoding of a set of prompts, beside plain decoding."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.config.target import DEFAULT_TARGET
from dflash_ddp.console import Progress, log
from dflash_ddp.data.building import prepare_corpus
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.sources import read_conversations
from dflash_ddp.data.template import prompt_ids
from dflash_ddp.decoding.generation import Answer, decode_plainly, decode_speculatively
from dflash_ddp.decoding.sampling import Sampler
from dflash_ddp.drafter.exporting import load_export, read_provenance
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.errors import UserError
from dflash_ddp.files import write_json
from dflash_ddp.pretrained import TargetFacts, load_facts, load_tokenizer
from dflash_ddp.ranks.topology import Launch, claim_device, compute_dtype
from dflash_ddp.target.loading import load_model, stop_token_ids, vocabulary_of


def evaluate(settings: Settings) -> None:
    """The `evaluate` command. Under torchrun, each copy of the target takes a share of the prompts."""
    if settings.evaluate.prompts == 0:
        log.info("evaluate.prompts=0: nothing to evaluate.")
        return
    launch, gpus = Launch.from_environment(), settings.target.gpus
    if launch.world % gpus:
        raise UserError(f"target.gpus={gpus} needs torchrun --nproc_per_node {gpus}, or a multiple; or set it to 1.")
    device = claim_device(settings, launch)
    _check_fit(settings, load_export(drafter_folder(settings), torch.device("meta"), torch.float32).spec)
    recorded = read_provenance(drafter_folder(settings))
    if recorded.get("target", settings.target.name) != settings.target.name:
        log.warning(f"The drafter was trained for {recorded['target']}, not for target.name={settings.target.name}.")
    if settings.data.thinking is None:
        settings.data.thinking = recorded.get("thinking")
    settings.data.template_kwargs = (recorded.get("template_kwargs") or {}) | settings.data.template_kwargs
    prompts = evaluation_prompts(settings)
    if not prompts:
        raise UserError("There are no held-out conversations to evaluate on; set evaluate.path to a file of prompts.")
    log.info(f"Evaluating {drafter_folder(settings)} with {settings.target.name} on {len(prompts)} prompts")
    if launch.world == 1:
        write_evaluation(settings, evaluate_share(settings, device, prompts))
        return
    dist.init_process_group("gloo")
    group = dist.new_subgroups(gpus, backend="nccl" if device.type == "cuda" else "gloo")[0] if gpus > 1 else None
    shares: list[Any] = [None] * launch.world
    mine = evaluate_share(settings, device, prompts, launch.rank // gpus, launch.world // gpus, group)
    dist.all_gather_object(shares, mine)
    dist.destroy_process_group()
    if launch.rank == 0:
        write_evaluation(settings, [result for share in shares[::gpus] for result in share])


def drafter_folder(settings: Settings) -> Path:
    return Path(settings.drafter.path).expanduser() if settings.drafter.path else settings.run_dir / "drafter"


def use_recorded_target(settings: Settings) -> None:
    """For a user who named no target: take the one that the export was trained for."""
    recorded = read_provenance(drafter_folder(settings))
    if "target" not in recorded:
        return
    named_after_default = settings.drafter.path and settings.run_dir == Settings().run_dir
    settings.target.name = recorded["target"]
    settings.target.revision = settings.target.revision or recorded.get("revision")
    if named_after_default:
        settings.output_dir = None  # The result belongs under this target's name.


def evaluation_prompts(settings: Settings) -> list[list[int]]:
    count, path = settings.evaluate.prompts, settings.evaluate.path
    has_corpus = settings.data.path is not None or settings.target.name == DEFAULT_TARGET
    if count == 0 or (path is None and not has_corpus):
        return []
    tokenizer = load_tokenizer(settings.target)
    if path is None:
        return prepare_corpus(settings, tokenizer).held_out_prompts()[:count]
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
    drafter = load_export(drafter_folder(settings), device, compute_dtype(device))
    facts = _check_fit(settings, drafter.spec)
    model = load_model(settings.target, device, group)
    vocabulary, stops = vocabulary_of(model, facts), stop_token_ids(model, load_tokenizer(settings.target))

    def both_ways(number: int, limit: int) -> tuple[Answer, Answer]:
        seed = int(np.random.SeedSequence([settings.seed, number]).generate_state(1)[0])
        sampler = Sampler(keys.temperature, keys.top_p, keys.top_k, torch.Generator(device).manual_seed(seed))
        drafted = decode_speculatively(model, drafter, vocabulary, prompts[number], limit, stops, sampler)
        return drafted, decode_plainly(model, prompts[number], limit, stops, sampler)

    both_ways(numbers[0], limit=drafter.spec.block_size + 1 if device.type == "cuda" else 2)  # First calls are slow.
    results, progress = [], Progress("Decoded", len(numbers))
    for number in numbers:
        drafted, plain = both_ways(number, keys.max_new_tokens)
        results.append(
            {
                "prompt": number,
                "device": device.type,
                "block_size": drafter.spec.block_size,
                "rounds": drafted.rounds,
                "seconds": drafted.seconds,
                "plain_tokens": sum(plain.rounds),
                "plain_seconds": plain.seconds,
                "identical": drafted.tokens == plain.tokens,
            }
        )
        progress.advance()
    return results


def _check_fit(settings: Settings, spec: DrafterSpec) -> TargetFacts:
    facts = load_facts(settings.target)
    sizes = {
        "hidden size": (spec.hidden_size, facts.hidden_size),
        "vocabulary": (spec.vocab_size, facts.vocab_size),
        "layer count": (spec.target_layers, facts.layers),
    }
    if unequal := [f"a {name} of {needs}, not {has}" for name, (needs, has) in sizes.items() if needs != has]:
        raise UserError(
            f"The drafter in {drafter_folder(settings)} does not fit target.name={settings.target.name}: it needs "
            f"{'; '.join(unequal)}. Set target.name to the model that it was trained for."
        )
    return facts


def write_evaluation(settings: Settings, results: list[dict]) -> None:
    def total(name: str) -> float:
        return sum(result[name] for result in results)

    rounds = np.array([gained for result in results for gained in result["rounds"]])
    greedy, slots = settings.evaluate.temperature == 0, range(1, results[0]["block_size"])
    report: dict[str, Any] = {
        "acceptance_length": float(rounds.mean()) if len(rounds) else None,
        "by_position": [float((rounds > slot).mean()) for slot in slots] if len(rounds) else [],
        "tokens_per_second": int(rounds.sum()) / total("seconds") if len(rounds) else None,
        "plain_tokens_per_second": total("plain_tokens") / total("plain_seconds") if total("plain_tokens") else None,
        "identical": total("identical") / len(results) if greedy else None,
        "prompts": len(results),
        "rounds": len(rounds),
        "temperature": settings.evaluate.temperature,
        "max_new_tokens": settings.evaluate.max_new_tokens,
        "target": settings.target.name,
        "drafter": str(drafter_folder(settings)),
    }
    path = settings.run_dir / "evaluation.json"
    write_json(path, report)
    _announce(report, in_bf16=results[0]["device"] == "cuda")
    log.info(f"Wrote {path}")


def _announce(report: dict[str, Any], in_bf16: bool) -> None:
    if not report["rounds"]:
        log.warning("The target ended every answer at its first token, so nothing was drafted. Check the prompts.")
        return
    log.info(
        f"Acceptance length {report['acceptance_length']:.2f} "
        f"({report['rounds']:,} rounds on {report['prompts']} prompts, temperature {report['temperature']:g})"
    )
    log.info("Share of rounds that keep draft 1, 2, ...: " + " ".join(f"{kept:.2f}" for kept in report["by_position"]))
    if plain := report["plain_tokens_per_second"]:
        speed = report["tokens_per_second"]
        log.info(f"{speed:.1f} tokens/s with the drafter, {plain:.1f} without ({speed / plain:.2f}x, in transformers)")
    if report["identical"] is not None:
        why = "; bf16 may flip near-ties between two tokens" if in_bf16 else ""
        log.info(f"{report['identical']:.0%} of the answers equal plain greedy decoding{why}")
