"""What takes the target's place in a run whose hidden states come from features.url or features.path."""

from functools import partial

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.overrides import command_line
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.exact import check_greedy, evaluate_by_server, evaluate_stored, vocabulary_on
from dflash_ddp.evaluation.prompts import on_held_out
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.features.outside import open_states, outside_layers
from dflash_ddp.features.read_ahead import HostStates, states_of
from dflash_ddp.features.state_store import StateStore
from dflash_ddp.target.checking import (
    GREEDY_SAMPLES,
    SAMPLES,
    are_greedy_by_states,
    feature_rms,
    foreign_answers_note,
    reading_of_states,
)
from dflash_ddp.target.identity import TargetIdentity, difference
from dflash_ddp.training.run_plan import RunPlan


def check_source(settings: Settings, spec: DrafterSpec) -> None:
    """What can be known before the corpus exists."""
    if settings.features.url is not None and settings.features.path is not None:
        raise UserError("train takes features.url or features.path, not both; capture takes both.")
    if not set(spec.feature_layout(settings.train.loss, torch.float32).layers) <= set(outside_layers(settings, spec)):
        raise UserError(
            f"vLLM does not give this family's last hidden state, which train.loss={settings.train.loss} needs. "
            "Set train.loss=ce, with drafter.kind=dflash or dflash2."
        )
    check_greedy(settings)
    with open_states(settings, spec, rank=0):
        pass


def check_coverage(settings: Settings, plan: RunPlan) -> None:
    """That the source has the hidden states of this target, for all of this corpus."""
    spec, corpus = plan.state.spec, plan.corpus
    with open_states(settings, spec, rank=0) as states:
        if not isinstance(states, StateStore):
            longest, _ = corpus.longest()
            return states.read(longest, states.staging(spec.target_layer_ids, len(longest), pinned=False))
        assert plan.state.target
        require_target(states, plan.state.target, settings)
        if missing := sum(ids not in states for ids, _ in corpus.kept()):
            raise UserError(
                f"features.path={states.folder} lacks {missing:,} of the corpus's sequences. Its capture did not "
                "finish, or had other data or another data.max_length. capture with this command's keys adds them."
            )


def require_target(store: StateStore, identity: TargetIdentity, settings: Settings) -> None:
    if change := difference(store.manifest.target, identity, settings.target):
        raise UserError(
            f"features.path={store.folder} holds the hidden states of {store.manifest.target_name}, and "
            f"target.name={settings.target.name} is another model: {change}. Capture into another folder."
        )


def survey(
    settings: Settings, spec: DrafterSpec, corpus: Corpus, states: HostStates, vocabulary: Vocabulary
) -> tuple[bool, list[float], list[str]]:
    """As the self-check has them: whether the held-out answers are greedy, the features' sizes, and warnings."""
    layers, samples = outside_layers(settings, spec), corpus.conversations(SAMPLES)
    read, has_last = partial(states_of, states, layers, vocabulary.head), layers != spec.target_layer_ids
    readings = [reading_of_states(each, read(each[0]), vocabulary) for each in samples]
    held_out = corpus.held_out_conversations(GREEDY_SAMPLES) if has_last and settings.validation.every else []
    note = foreign_answers_note(readings) if has_last else None
    return are_greedy_by_states(read, vocabulary, held_out), feature_rms(readings).tolist(), [note] if note else []


def evaluate_without_target(settings: Settings, plan: RunPlan, device: torch.device) -> Evaluation | None:
    """Files can only supply the held-out answers, which must then be the target's greedy ones."""
    export, asked, spec = settings.run_dir.export.path, settings.evaluate, plan.state.spec
    if settings.features.url is not None:
        return evaluate_by_server(settings, export, plan.suites, device)
    if on_held_out(settings) and asked.temperature == 0 and load_facts(settings.target).residual_streams == 1:
        with open_states(settings, spec, rank=0) as states:
            vocabulary, answered = vocabulary_on(device, settings), plan.corpus.held_out_conversations(asked.prompts)
            read = partial(states_of, states, [spec.target_layers - 1], vocabulary.head)
            if all(ids in states for ids, _ in answered) and are_greedy_by_states(read, vocabulary, answered):
                return evaluate_stored(settings, export, answered, states, vocabulary)
    command = command_line("evaluate", {"output_dir": str(settings.run_dir)})
    log.info(
        f"Stored states can evaluate only the target's greedy held-out answers. To load it and decode:\n  {command}"
    )
    return None
