"""The fields of a record: the names that we know, and how to reach a value in objects, JSON text or dotted names."""

import json
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.conversation import GENERATED, HELD_OUT_MARK, SOURCE_MARK, Unusable

# Data sets keep the parts of a conversation under these names. An earlier name takes precedence.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
ANSWERS = ("completion", "response", "output", "solution", "answer")
SAMPLES = "responses"  # several answers to one prompt
MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
SYSTEMS = ("system", "system_prompt", "instructions")
TOOLS = ("tools", "functions")
RECORDINGS = ("audio", "audios", "video", "videos")
MEDIA = ("image", "images", *RECORDINGS)
MEDIA_COLUMN = re.compile(
    r"(\w+_)?(image|img|picture|pic|photo|screenshot|audio|video)s?"
    r"(_?(path|file|file_?name|name|url|id|base64|b64|bytes|data|list|\d+)s?)?|file_?name"
)

# Loggers keep a request and its response under these names.
REQUESTS = ("request", "request_body", "body", "params")
RESPONSES = ("response", "response_body", "result")
PARAMETERS = ("model_parameters", "modelparameters", "proxy_server_request")  # the request without its messages
STOPS = ("stop", "stop_sequences")
# vLLM hands these fields of a request to the chat template.
VARIABLES = ("reasoning_effort", "enable_thinking", "documents", "tool_choice", "response_format")

# OpenTelemetry's spans use these names.
ATTRIBUTES = ("attributes", "spanattributes", "span_attributes", "tags")
NAMESPACES = ("gen_ai", "llm")  # the prefixes of the attributes that describe a model's call
TRACE_IDS = ("trace_id", "traceid")
# Each line that the Collector writes has one of these lists, with the two lists named here nested inside.
OTLP = {"resourcespans": ("scopeSpans", "spans"), "resourcelogs": ("scopeLogs", "logRecords")}

# These groups of the names above decide which columns are read, and which are copied.
CONTEXT_COLUMNS = (*SYSTEMS, *TOOLS, "chat_template_kwargs", *MEDIA)
CONVERSATION_COLUMNS = {
    *(*CHATS, *PROMPTS, *ANSWERS, *MASKS, *CONTEXT_COLUMNS, HELD_OUT_MARK, SOURCE_MARK, GENERATED),
    *("input_ids", "attention_mask", "chosen", "turns", "history", "context", "text", "reasoning_content"),
}
LOG_COLUMNS = {*REQUESTS, *RESPONSES, "choices", "extra_body"}
REQUEST_HOLDERS = {*PARAMETERS, *ATTRIBUTES, *NAMESPACES, "chat"}  # Each holds a request, or a part of one.
_OUTCOME_COLUMNS = ("label", "custom_id", "error", "previous_response_id", "incomplete_details")
_CALL_COLUMNS = {*TRACE_IDS, *STOPS, "type", "level", "status", "call_type", "error_str"}

MAX_NESTING = 100
MISSING = object()
EMPTY_VALUES: tuple[Any, ...] = (None, "", "{}", "[]", "null", {}, [])  # what loggers write when they have no value
_OPENS_A_STRUCTURE = re.compile(r'\s*"?[\[{]')  # JSON that was encoded twice starts with a quote.


def used_columns(data: DataSettings) -> frozenset[str]:
    """Return the names that mark a line as a table's header, or an object as a record."""
    known = [*CONVERSATION_COLUMNS, *LOG_COLUMNS, *_OUTCOME_COLUMNS, *VARIABLES, "reasoning", "thinking"]
    return frozenset([*known, *columns_in_settings(data)])


def is_auxiliary_column(name: str) -> bool:
    """Say whether a column may affect how a record is read, although it is not among the `used_columns`."""
    prefix, dot, _ = name.partition(".")
    if dot and prefix in (*REQUESTS, *RESPONSES, "input", "output"):
        return True
    if prefix in REQUEST_HOLDERS or prefix in _CALL_COLUMNS:
        return True
    return name in (SAMPLES, *OTLP) or bool(MEDIA_COLUMN.fullmatch(name))


def columns_in_settings(data: DataSettings) -> set[str]:
    """Return the columns that data.columns may refer to. "a.b" may be a column, or a field of the column "a"."""
    names = []
    for path in (data.columns or {}).values():
        names += [path, *_steps_of(path)[:1]]
    return set(map(column_name, names))


def column_name(name: str) -> str:
    """Normalize a name to lower case, with underscores for spaces and hyphens."""
    return _normalized(name) if len(name) < 200 else name


@lru_cache(maxsize=1024)
def _normalized(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff").strip().lower())


def fields_of(record: dict) -> dict[str, Any]:
    """Return the fields under normalized names. Nulls are dropped, and so is the NaN that pandas writes for a null."""
    return {column_name(name): value for name, value in record.items() if value is not None and value == value}


def first_fields(value: Any) -> dict[str, Any]:
    """Return the fields of an object, or of the first object of a list. Any other value has no fields."""
    first = value[0] if isinstance(value, list) and value else value
    return fields_of(first) if isinstance(first, dict) else {}


def first_of(record: dict, *names: str, default: Any = None) -> Any:
    """Return the value of the first of these names that the record has."""
    for name in names:
        if name in record:
            return record[name]
    return default


def has_any(record: dict, *names: str) -> bool:
    return not record.keys().isdisjoint(names)


def as_text(value: Any) -> str:
    """Return a field as text. A number is written out, a null is empty, and a structure is refused."""
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Unusable("a field that should be text is not; name the text inside it with data.columns", repr(value))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Unusable("the text holds half of a surrogate pair", ascii(error.object[error.start])) from None
    return value


def decode_json(value: Any, what: str) -> Any:
    """Return a structure that may be stored as JSON text, even encoded twice. `what` names it in an error.

    Arrow gives each object the keys of all the others, as nulls. Nulls are therefore dropped, except inside JSON text.
    """
    if not isinstance(value, str):
        return without_nulls(value)
    try:
        while isinstance(value, str):
            value = json.loads(value) if value.strip() else None
        if not nests_too_deep(value):
            return value
    except ValueError as error:
        raise Unusable(f"{what} is not valid JSON", f"{value[:60]!r}: {error}") from None
    except RecursionError:
        pass
    raise Unusable(f"{what} nests deeper than the limit of {MAX_NESTING} levels")


def decode_if_text(value: Any, what: str) -> Any:
    """Decode JSON text, and leave any other value as it is, with its nulls."""
    return decode_json(value, what) if isinstance(value, str) else value


def parsed(value: Any) -> dict | list | None:
    """Return the object or list that a value is, or holds as JSON text. Return None for anything else."""
    if isinstance(value, str) and _OPENS_A_STRUCTURE.match(value):
        try:
            value = decode_json(value, "it")
        except Unusable:
            return None
    return value if isinstance(value, dict | list) else None


def as_object(value: Any) -> dict:
    """Return the object that a value is, or holds as JSON text. Return an empty object for anything else."""
    value = parsed(value)
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def unflatten(flat: dict) -> dict:
    """Turn dotted names into the objects and lists that they spell, so that {"a.0.b": 1} becomes {"a": [{"b": 1}]}."""
    plain = {}
    groups: dict[str, dict] = defaultdict(dict)
    for name, value in flat.items():
        prefix, _, rest = name.partition(".")
        if rest and rest.count(".") < MAX_NESTING:
            groups[prefix][rest] = value
        else:
            plain[name] = value
    nested = {prefix: _list_if_numbered(unflatten(group)) for prefix, group in groups.items()}
    return nested | plain


def _list_if_numbered(group: dict) -> dict | list:
    if all(re.fullmatch(r"\d{1,9}", name) for name in group):
        return [group[name] for name in sorted(group, key=int)]
    return group


def field_at(record: dict, path: str) -> Any:
    """Return a column, or a field inside one such as response.choices.0.message. Return MISSING if there is none."""
    is_column = column_name(path) in map(column_name, record)
    steps = [path] if is_column else _steps_of(path)
    value: Any = record
    for step in steps:
        if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
            return None
        value = _child(parsed(value), step)
        if value is MISSING:
            break
    return value


def _steps_of(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def _child(value: dict | list | None, step: str) -> Any:
    if isinstance(value, dict):
        named = {column_name(name): inner for name, inner in value.items()}
        step = column_name(step)
        return named[step] if step in named else unflatten(named).get(step, MISSING)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return MISSING
