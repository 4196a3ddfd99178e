"""The prompts to evaluate on: a file's, or the held-out ones."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice

from dflash_ddp.config import Settings
from dflash_ddp.config.saving import read_config
from dflash_ddp.config.target_keys import DEFAULT_TARGET
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.data.cache import prepare_corpus, stored_corpora
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.drafter.exporting import read_provenance


def corpus_trained_on(export: ExportDir, settings: Settings) -> Corpus | None:
    """Unless other data is asked for. Built again by a later release, it might hold out what the drafter has seen."""
    run, made = RunDir(export.path.parent), read_provenance(export)
    if not made or export != run.export:
        return None
    then, now = read_config(run).get("data", {}), asdict(settings.data)
    if not then or any(now.get(name) != value for name, value in then.items() if name not in ("cache_dir", "workers")):
        return None
    return next(stored_corpora(settings, run, made.corpus), None)


def evaluation_prompts(settings: Settings, corpus: Corpus | None = None) -> list[list[int]]:
    count, path = settings.evaluate.prompts, settings.evaluate.path
    if count == 0:
        return []
    if path is None:
        if corpus is None and (settings.data.path is not None or settings.target.name == DEFAULT_TARGET):
            corpus = prepare_corpus(settings, load_tokenizer(settings.target))
        return [] if corpus is None else corpus.held_out_prompts()[:count]
    try:
        prompts = list(islice(_prompts_in_file(settings), count))
    except UserError as error:
        raise UserError(f"evaluate.path: {error}") from error
    if not prompts:
        raise UserError(
            f"evaluate.path={path} holds no prompt: it needs conversations with a user's message that fits the target."
        )
    return prompts


def _prompts_in_file(settings: Settings) -> Iterator[list[int]]:
    """Each conversation through its last question. Of several questions in a row, only the first can be asked."""
    template = template_of(load_tokenizer(settings.target), settings.data)
    longest = load_facts(settings.target).max_positions - 1
    for chat in read_conversations(settings.evaluate.path, settings.data):
        roles = [message["role"] for message in chat.messages]
        ends = [
            place + 1 for place, role in enumerate(roles) if role == "user" and roles[place - 1 : place] != ["user"]
        ]
        try:
            if ends:
                yield prompt_ids(template.given(chat.variables), chat.messages[: ends[-1]], chat.tools, longest)
        except Unusable as error:
            log.warning(f"Skipping {chat.origin}: {error}")
