"""Records that stand for several conversations: a prompt with many responses, or a batch of spans."""

from collections.abc import Iterator
from typing import Any

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.readers.messages import column_name, fields
from dflash_ddp.data.readers.names import CHATS
from dflash_ddp.data.readers.nesting import parsed
from dflash_ddp.data.readers.recognizing import speaker
from dflash_ddp.data.readers.records import Record

SAMPLES = "responses"
# The lists inside one another that the OpenTelemetry Collector writes on each line.
OTLP = {"resourcespans": ("scopeSpans", "spans"), "resourcelogs": ("scopeLogs", "logRecords")}


def one_by_one(record: Record, data: DataSettings) -> Iterator[Record]:
    """Any other record comes back as it is."""
    raw = record.value if isinstance(record.value, dict) else {}
    kind, values = "span", _spans(raw)
    if not values:
        kind, values = "response", _with_each_response(raw, data)
    if not values:
        yield record
    for number, value in enumerate(values, 1):
        yield record._replace(value=value, origin=f"{record.origin}, {kind} {number}", size=record.size // len(values))


def _spans(raw: dict) -> list:
    for column, value in raw.items():
        if inner := OTLP.get(column_name(column)):
            level = list(parsed(value) or [])
            for name in inner:
                level = [each for holder in level for each in _listed(holder, name)]
            return level
    return []


def _listed(holder: Any, name: str) -> list:
    return holder[name] if isinstance(holder, dict) and isinstance(holder.get(name), list) else []


def _with_each_response(raw: dict, data: DataSettings) -> list[dict]:
    wanted = column_name(data.columns.get("answer", "")) if data.columns else SAMPLES
    column = next((name for name in raw if column_name(name) == wanted), None)
    if column is None:
        return []
    # Under any other name, JSON text of a list may be one answer.
    answers = parsed(raw[column]) if wanted == SAMPLES else raw[column]
    if not isinstance(answers, list) or not all(isinstance(each, str) or speaker(each) for each in answers):
        return []
    if data.columns:
        are_texts = all(isinstance(each, str) for each in answers)
        return [raw | {column: answer} for answer in answers] if are_texts else []
    if _has_an_answer(fields(raw)):
        return []
    others = {name: value for name, value in raw.items() if name != column}
    return [others | {"response": answer} for answer in answers]


def _has_an_answer(record: dict) -> bool:
    """A column named `answer` or `solution` does not count: beside responses, it is the key for marking them."""
    chats = [turns for name in CHATS if isinstance(turns := parsed(record.get(name)), list)]
    has_column = not record.keys().isdisjoint(("response", "completion", "output", "chosen"))
    return has_column or any(speaker(turns[-1:]) == "assistant" for turns in chats)
