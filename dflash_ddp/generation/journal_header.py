"""The first line of a journal. It says which target and settings made the answers, and so what may continue them.

The target is known by its content where its files are at hand, and otherwise by its name.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET, TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import base_of, canonical_name, load_tokenizer
from dflash_ddp.data.generated import header_of, journal_of, vocabulary_checksum
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.target.checkpoint_files import fetch, weight_files
from dflash_ddp.target.identity import TargetIdentity, difference, identify, pinned, stop_tokens

FORMAT = 4
SHARE = "regenerate.share"
PRECISION = "regenerate.precision"
BEFORE_FORMAT_3 = {PRECISION: "bf16"}
SHARE_OF_AUTO = 0.5  # recipe=auto chose this share while journals had format 1.


@dataclass(frozen=True)
class Author:
    """Everything about a target that decides its answers. A field is None where it is not known."""

    name: str
    served_as: str | None = None  # This is regenerate.model, if servers know the target by another name.
    commit: str | None = None  # This is its commit on the hub.
    identity: TargetIdentity | None = None
    stop_tokens: list[int] | None = None
    tokenizer: str | None = None  # This is a checksum of the vocabulary.
    chat_template: str | None = None  # This is a checksum too.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Author":
        return replace(cls(**fields), identity=fields["identity"] and TargetIdentity(**fields["identity"]))

    def completed_by(self, earlier: "Author") -> "Author":
        """Fills the unknown fields from an earlier record of the same target, since this machine may lack its files."""
        return replace(earlier, **{name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class JournalHeader:
    target: Author
    settings: dict[str, Any]  # A file is continued only under the same values, but for the precision.
    conversations: int | None  # The data has this many. The file is finished when the journal has an entry for each.
    data: Any = None  # This is data.path, for messages.
    keeps_plain: bool = False  # If this is true, records of text or tokens are copied as they are.
    unset_share: float | None = None  # If a recipe chose the share, an unset regenerate.share means this one.
    skips_images: bool = False  # A file that was begun before format 4 goes on without the records that have images.

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT} | asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any], answers: Path, target: TargetSettings) -> "JournalHeader":
        rest = dict(fields)
        version = rest.pop("format", None)
        if isinstance(version, int) and version > FORMAT:
            raise UserError(f"{answers} was written by a newer dflash_ddp, with journal format {version}; upgrade.")
        try:
            if version == 1:
                return replace(_from_format_1(rest, target), skips_images=True)
            if version in (2, 3):
                rest["skips_images"] = True
            if version == 2:
                rest["settings"] = BEFORE_FORMAT_3 | rest["settings"]
            return replace(cls(**rest), target=Author.from_json(rest["target"]))
        except (KeyError, TypeError):
            raise refusal(answers, f"cannot be continued, since {journal_of(answers).name} is damaged") from None


def stored_header(answers: Path, target: TargetSettings) -> JournalHeader | None:
    """Returns the header of a file of answers, or None if there are no answers to continue."""
    fields = header_of(answers) if answers.is_file() and answers.stat().st_size else None
    return JournalHeader.from_json(fields, answers, target) if fields else None


def what_decides_answers(settings: Settings, share: float) -> dict[str, Any]:
    """Returns the generation keys that decide the answers. The keys for where and how fast to generate may change."""
    names = ("max_new_tokens", "temperature", "top_p", "top_k")
    return {f"regenerate.{name}": getattr(settings.regenerate, name) for name in names} | {SHARE: share}


def recorded_settings(settings: Settings, share: float) -> dict[str, Any]:
    return {
        "data.thinking and data.template_kwargs": template_variables(settings.data),
        **what_decides_answers(settings, share),
        PRECISION: settings.regenerate.precision,
        "data.max_pixels": settings.data.max_pixels,
        "seed": settings.seed,
    }


def continued(then: JournalHeader, now: JournalHeader, answers: Path, target: TargetSettings) -> JournalHeader:
    """Returns the header with which a file goes on. It refuses to mix answers, or to pass old ones off as new."""
    if change := change_of_author(then.target, now.target, target):
        raise refusal(answers, f"was begun with another target, {then.target.name}, than {now.target.name}: {change}")
    # The precision may change like the engine, since the next GPU or server may have no FP8.
    now = replace(now, settings=now.settings | {PRECISION: then.settings[PRECISION]})
    if not now.settings["regenerate.temperature"]:  # Greedy answers are the same for any seed.
        now = replace(now, settings=now.settings | {"seed": then.settings.get("seed")})
    for name, value in now.settings.items():
        if then.settings.get(name) != value:
            raise refusal(answers, f"was begun with {name}={then.settings.get(name)}, not {value}")
    author = now.target.completed_by(then.target)
    return replace(now, target=author, unset_share=then.unset_share, skips_images=then.skips_images)


def refusal(answers: Path, why: str) -> UserError:
    return UserError(f"{answers} {why}. It is left as it is: choose another regenerate.out, or delete it.")


def _from_format_1(fields: dict[str, Any], target: TargetSettings) -> JournalHeader:
    """Format 1 named the target and its revision as they were given. Without a share, all answers were replaced."""
    settings: dict[str, Any] = {SHARE: 1.0} | BEFORE_FORMAT_3 | fields
    name = settings.pop("target.name (or regenerate.model)")
    revision = settings.pop("target.revision")
    author = Author(str(name), commit=None if revision in (target.revision, "main") else revision)
    unset_share = SHARE_OF_AUTO if settings[SHARE] == SHARE_OF_AUTO else None
    return JournalHeader(author, settings, conversations=None, unset_share=unset_share)


def at_commit(target: TargetSettings, author: Author) -> TargetSettings:
    """Returns the target, pinned as it was when `author` was made from it."""
    return replace(target, revision=author.commit or target.revision)


def local_author(target: TargetSettings, earlier: Author | None) -> Author:
    """Describes a target whose weights this job needs anyway. They are not read again if `earlier` came from them."""
    target = pinned(target)
    return replace(_without_weights(target), identity=identify(target, earlier.identity if earlier else None))


def serves_unnamed_target(settings: Settings) -> bool:
    """Whether regenerate.model names a model, while the user has not said in target.name what that model is."""
    return settings.regenerate.model not in (None, DEFAULT_TARGET) and settings.target.name == DEFAULT_TARGET


def served_author(settings: Settings, earlier: Author | None, needs_weights: bool) -> Author:
    """Describes the target behind regenerate.url. No weights are downloaded, unless the job `needs_weights` anyway."""
    target = settings.target
    model = settings.regenerate.model
    served_as = None if model == target.name else model
    if needs_weights:
        return replace(local_author(target, earlier), served_as=served_as)
    if served_as and serves_unnamed_target(settings):
        return _by_name(Author(served_as), "target.name is not set")
    try:
        target = pinned(target)
        author = local_author(target, earlier) if _has_weights_here(target) else _without_weights(target)
    except UserError:
        return _by_name(Author(model or target.name), f"target.name={target.name} cannot be read here")
    author = replace(author, served_as=served_as)
    if author.identity or author.commit:
        return author
    return _by_name(author, "its weights are not on this machine")


def change_of_author(then: Author, now: Author, target: TargetSettings) -> str | None:
    """Says in words what has changed, or returns None if nothing is known to have. `now` was made from `target`."""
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
    """Describes a pinned target without reading its weights."""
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
    """Looks in the target's folder, or else in the hub's cache, which keeps all files of a commit in one folder."""
    base = base_of(target)
    config_file = fetch(base, "config.json")
    assert config_file, "pinning the target has read its config"
    try:
        return bool(weight_files(replace(base, name=str(config_file.parent), revision=None)))
    except UserError:
        return False
