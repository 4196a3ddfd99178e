"""The first line of a journal: what its answers were made by, and so what may continue them."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.generated import header_of, journal_of
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.generation.authors import Author, change_of_author

FORMAT = 3
SHARE = "regenerate.share"
BEFORE_FORMAT_3 = {"regenerate.precision": "bf16"}
SHARE_OF_AUTO = 0.5  # what recipe=auto chose while journals had format 1


@dataclass(frozen=True)
class JournalHeader:
    target: Author
    settings: dict[str, Any]  # A file is continued only under the same values.
    conversations: int | None  # in the data. The file is finished when the journal has an entry for each.
    data: Any = None  # data.path, for messages
    keeps_plain: bool = False  # whether text and token records are copied as they are
    unset_share: float | None = None  # what an unset regenerate.share means for this file, if a recipe chose it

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
                return _from_format_1(rest, target)
            if version == 2:
                rest["settings"] = BEFORE_FORMAT_3 | rest["settings"]
            return replace(cls(**rest), target=Author.from_json(rest["target"]))
        except (KeyError, TypeError):
            raise refusal(answers, f"cannot be continued, since {journal_of(answers).name} is damaged") from None


def stored_header(answers: Path, target: TargetSettings) -> JournalHeader | None:
    """None unless there are answers to continue."""
    fields = header_of(answers) if answers.is_file() and answers.stat().st_size else None
    return JournalHeader.from_json(fields, answers, target) if fields else None


def what_decides_answers(settings: Settings, share: float) -> dict[str, Any]:
    """Beside the target and the data. Where and how fast they are generated may change at any time."""
    names = ("max_new_tokens", "temperature", "top_p", "top_k", "precision")
    return {f"regenerate.{name}": getattr(settings.regenerate, name) for name in names} | {SHARE: share}


def recorded_settings(settings: Settings, share: float) -> dict[str, Any]:
    return {
        "data.thinking and data.template_kwargs": template_variables(settings.data),
        **what_decides_answers(settings, share),
        "seed": settings.seed,
    }


def continued(then: JournalHeader, now: JournalHeader, answers: Path, target: TargetSettings) -> JournalHeader:
    """The header with which a file goes on. It is refused if that would mix answers, or pass old ones off as new."""
    if change := change_of_author(then.target, now.target, target):
        raise refusal(answers, f"was begun with another target, {then.target.name}, than {now.target.name}: {change}")
    for name, value in now.settings.items():
        if then.settings.get(name) != value:
            raise refusal(answers, f"was begun with {name}={then.settings.get(name)}, not {value}")
    return replace(now, target=now.target.completed_by(then.target), unset_share=then.unset_share)


def refusal(answers: Path, why: str) -> UserError:
    return UserError(f"{answers} {why}. It is left as it is: choose another regenerate.out, or delete it.")


def _from_format_1(fields: dict[str, Any], target: TargetSettings) -> JournalHeader:
    """It named the target and the revision as they were given. Before there was a share, all answers were replaced."""
    settings: dict[str, Any] = {SHARE: 1.0} | BEFORE_FORMAT_3 | fields
    name, revision = settings.pop("target.name (or regenerate.model)"), settings.pop("target.revision")
    author = Author(str(name), commit=None if revision in (target.revision, "main") else revision)
    unset_share = SHARE_OF_AUTO if settings[SHARE] == SHARE_OF_AUTO else None
    return JournalHeader(author, settings, conversations=None, unset_share=unset_share)
