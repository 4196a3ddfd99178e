"""What is asked of the data, which differs between the `regenerate` command and the stage before training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.data.templates.chat_template import Template, is_chat, template_of, tokenize_start
from dflash_ddp.data.templates.passages import NO_ANSWER, by_markers
from dflash_ddp.generation.journal_header import stored_header
from dflash_ddp.generation.turns import NO_ROOM, Check, Question


@dataclass(frozen=True)
class Scope:
    share: float | None  # of the answered conversations that get new answers. None spares the held-out ones too.
    keeps_plain: bool = False  # Text and token records are copied. Otherwise text is a prompt, and tokens are skipped.
    max_length: int | None = None  # If given, no answer is asked for that training would not read.

    @property
    def for_training(self) -> bool:
        return self.max_length is not None


def out_of(settings: Settings) -> Path:
    return Path(str(settings.regenerate.out)).expanduser()


def scope_of(settings: Settings, for_training: bool) -> Scope:
    """A file that has been begun goes on as it began, in whatever the user has not chosen."""
    share = settings.regenerate.share
    stored = stored_header(out_of(settings), settings.target) if settings.regenerate.out else None
    if share is None and stored:
        share = stored.unset_share
    if not for_training:
        return Scope(1.0 if share is None else share, keeps_plain=bool(stored and stored.keeps_plain))
    if stored:
        keeps_plain = stored.keeps_plain
    else:  # Whoever asks for answers to nothing but text means that text as prompts.
        keeps_plain = any(each.messages for each in conversations_of(settings, keeps_plain=True))
    return Scope(share, keeps_plain, settings.data.max_length)


def conversations_of(settings: Settings, keeps_plain: bool, quiet: bool = True, **how: Any) -> Iterator[Conversation]:
    """Text that is a rendered chat with no answer is a prompt in any case."""
    template = cache(lambda: template_of(load_tokenizer(settings.target), settings.data))
    for each in read_conversations(data_path(settings), settings.data, plain=keeps_plain, quiet=quiet, **how):
        if each.text is not None and _is_a_rendered_prompt(template(), each.text):
            yield replace(each, messages=[{"role": "user", "content": each.text}], text=None)
        else:
            yield each


def trainability_check(settings: Settings, max_length: int | None) -> Check | None:
    """It raises Unusable for a question whose answer training could not use."""
    if max_length is None:
        return None
    tokenizer = load_tokenizer(settings.target)
    usual = template_of(tokenizer, settings.data)

    def tokenize(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def check(question: Question) -> None:
        template, messages = usual.given(question.variables), question.messages
        text = template.ready_prompt(messages) or template.render(template.adapt(messages), question.tools, prompt=True)
        if len(text.encode(errors="replace")) < max_length:  # A token has at least one byte, and this is much faster.
            return
        if len(tokenize_start(tokenize, text, max_length)) >= max_length:
            raise Unusable(NO_ROOM, f"Its prompt has at least data.max_length={max_length} tokens.")

    return check


def _is_a_rendered_prompt(template: Template, text: str) -> bool:
    if not is_chat(template, text):
        return False
    try:
        by_markers(template, text)
    except Unusable as error:
        return error.reason == NO_ANSWER
    return False
