"""Which target wrote a file of answers: by its content where its files are at hand, and otherwise by its name."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET, TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import base_of, canonical_name, load_tokenizer
from dflash_ddp.data.generated import vocabulary_checksum
from dflash_ddp.target.checkpoint_files import fetch, weight_files
from dflash_ddp.target.identity import TargetIdentity, difference, identify, pinned, stop_tokens


@dataclass(frozen=True)
class Author:
    """All about a target that decides its answers. A field is None where it is not known."""

    name: str
    served_as: str | None = None  # regenerate.model, where servers know it by another name
    commit: str | None = None  # on the hub
    identity: TargetIdentity | None = None
    stop_tokens: list[int] | None = None
    tokenizer: str | None = None  # a checksum of the vocabulary
    chat_template: str | None = None  # a checksum

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Author":
        return replace(cls(**fields), identity=fields["identity"] and TargetIdentity(**fields["identity"]))

    def completed_by(self, earlier: "Author") -> "Author":
        """What was known of the same target stays known, even on a machine that lacks its files."""
        return replace(earlier, **{name: value for name, value in vars(self).items() if value is not None})


def at_commit(target: TargetSettings, author: Author) -> TargetSettings:
    """The target, pinned as it was when `author` was made from it."""
    return replace(target, revision=author.commit or target.revision)


def local_author(target: TargetSettings, earlier: Author | None) -> Author:
    """Of a target whose weights this job needs anyway. They are not read again if `earlier` was made from them."""
    target = pinned(target)
    return replace(_without_weights(target), identity=identify(target, earlier.identity if earlier else None))


def served_author(settings: Settings, earlier: Author | None, needs_weights: bool) -> Author:
    """Of the target behind regenerate.url. No weights are downloaded, unless the job `needs_weights` anyway."""
    target, model = settings.target, settings.regenerate.model
    served_as = None if model == target.name else model
    if needs_weights:
        return replace(local_author(target, earlier), served_as=served_as)
    if served_as and target.name == DEFAULT_TARGET:  # Nobody has said that the servers run the default target.
        return _by_name(Author(served_as), "target.name is not set")
    try:
        target = pinned(target)
        author = local_author(target, earlier) if _has_weights_here(target) else _without_weights(target)
    except UserError:
        return _by_name(Author(model or target.name), f"target.name={target.name} cannot be read here")
    author = replace(author, served_as=served_as)
    return author if author.identity or author.commit else _by_name(author, "its weights are not on this machine")


def change_of_author(then: Author, now: Author, target: TargetSettings) -> str | None:
    """In words. None where both write the same answers, as far as is known. `now` was made from `target`."""
    if then.served_as and now.served_as and then.served_as != now.served_as:
        return f"regenerate.model has changed from {then.served_as} to {now.served_as}"
    if change := _change_of_model(then, now, target):
        if then.commit and now.commit and then.commit != now.commit and then.name == now.name:
            return f"{change}; target.revision={then.commit} gives the one that wrote the answers"
        return change
    if then.stop_tokens is not None and now.stop_tokens not in (None, then.stop_tokens):
        return f"its stop tokens have changed from {then.stop_tokens} to {now.stop_tokens}"
    if then.tokenizer and now.tokenizer not in (None, then.tokenizer):
        return "its tokenizer has changed"
    if then.chat_template and now.chat_template not in (None, then.chat_template):
        return "its chat template has changed"
    return None


def _change_of_model(then: Author, now: Author, target: TargetSettings) -> str | None:
    if then.identity and now.identity:
        return difference(then.identity, now.identity, at_commit(target, now))
    if then.commit and then.commit == now.commit:
        return None
    if {then.name, canonical_name(then.name)}.isdisjoint({now.name, now.served_as}):
        return "the names differ, and the weights cannot be compared"
    if then.commit and now.commit:
        return f"it is now at commit {now.commit}"
    return None


def _without_weights(target: TargetSettings) -> Author:
    """`target` is pinned."""
    tokenizer = load_tokenizer(target)
    return Author(
        name=canonical_name(target.name),
        commit=None if Path(target.name).expanduser().is_dir() else target.revision,
        stop_tokens=stop_tokens(target),
        tokenizer=vocabulary_checksum(tokenizer),
        chat_template=digest(tokenizer.chat_template),
    )


def _by_name(author: Author, why: str) -> Author:
    log.info(f"The target is known only by its name, {author.name}, since {why}. New weights would go unnoticed.")
    return author


def _has_weights_here(target: TargetSettings) -> bool:
    """In its folder, or else in the hub's cache, which keeps all files of a commit in one folder."""
    base = base_of(target)
    config_file = fetch(base, "config.json")
    assert config_file, "pinned has read it"
    try:
        return bool(weight_files(replace(base, name=str(config_file.parent), revision=None)))
    except UserError:
        return False
