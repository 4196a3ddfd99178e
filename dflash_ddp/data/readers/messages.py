"""Turns, calls and tools, however a data set spells them, in one OpenAI form."""

import html
import json
import re
from functools import lru_cache
from typing import Any

from dflash_ddp.data.conversation import STOP_STRING, Unusable
from dflash_ddp.data.readers.names import MEDIA

MAX_NESTING = 100
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
# How trainers mark a turn as having no loss: by one of these being 0 or false, or by `masked`.
_LOSS_MARKS = {"weight", "loss", "train", "training", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"}
CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
CONTENTS = ("content", "value", "text", "parts")
HAS_MEDIA = "it holds an image, audio or video"
_RESULTS = ("tool_result", "tool_call_response")
# Open WebUI stores an answer as it shows it: the reasoning quoted, and it and each call folded away in HTML.
_FOLDED = re.compile(r'<details type="(\w+)" done="')
_FOLDED_REASONING = re.compile(
    r'\s*<details type="reasoning" done="[^>]*>\s*<summary>[^<]*</summary>\n?(.*?)\n?^</details>\n*',
    re.DOTALL | re.MULTILINE,
)


def column_name(name: str) -> str:
    return _spelled_plainly(name) if len(name) < 200 else name


@lru_cache(maxsize=1024)
def _spelled_plainly(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff").strip().lower())


def fields(record: dict) -> dict[str, Any]:
    """Names in one spelling. A null is absent, and so is the NaN that pandas writes for one."""
    return {column_name(name): value for name, value in record.items() if value is not None and value == value}


def first_of(record: dict, *names: str, default: Any = None) -> Any:
    for name in names:
        if name in record:
            return record[name]
    return default


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def decoded(value: Any, what: str) -> Any:
    """A structure that may be held as JSON text, perhaps twice over. Only outside such text did Arrow add nulls."""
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


def decoded_or_none(text: str) -> Any:
    """For text that may just be text."""
    try:
        return decoded(text, "it")
    except Unusable:
        return None


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def as_text(value: Any) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if value is not None and not isinstance(value, str):
        raise Unusable("a field that should be text is not; name the text inside it with data.columns", repr(value))
    try:
        (value or "").encode()
    except UnicodeEncodeError as error:
        raise Unusable("the text holds half of a surrogate pair", ascii(error.object[error.start])) from None
    return value or ""


def listed_turns(turns: Any) -> list:
    turns = decoded(turns, "the conversation") if isinstance(turns, str) else turns
    return turns if isinstance(turns, list) else [turns]


def role_of(turn: dict) -> str | None:
    """None if the turn has no role that we know."""
    return _ROLES.get(column_name(str(first_of(turn, "role", "from"))))


def read_messages(turns: Any, loss_mask: list[int] | None = None) -> list[dict]:
    """`loss_mask` has a number for each turn."""
    turns, messages = listed_turns(turns), list[dict]()
    if loss_mask is not None and len(loss_mask) != len(turns):
        raise Unusable("`loss_mask` does not have one number for each message", f"{len(loss_mask)} for {len(turns)}")
    for place, turn in enumerate(turns):
        turn = decoded(turn, "a message") if isinstance(turn, str) else turn
        if not isinstance(turn, dict):
            raise Unusable("a message is not an object with a role and content", repr(turn))
        turn = fields(turn) | ({"weight": 0} if loss_mask and not loss_mask[place] else {})
        name = first_of(turn, "role", "from")
        if name is None:
            raise Unusable("a message has no role or from field", f"its fields are {', '.join(turn)}")
        if (role := role_of(turn)) is None:
            raise Unusable("a role is unknown", repr(name))
        if role == "call":
            calls = _calls(first_of(turn, "content", "value"))
            if messages and messages[-1]["role"] == "assistant":  # The target writes text and calls in one turn.
                messages[-1].setdefault("tool_calls", []).extend(calls)
                messages[-1] |= {"weight": 0} if _has_no_loss(turn) else {}
            else:
                messages.append(read_turn("assistant", turn | {"content": ""}) | {"tool_calls": calls})
        elif role in ("user", "tool") and isinstance(first_of(turn, *CONTENTS), list):
            messages += _results_and_text(role, turn)
        else:
            messages.append(read_turn(role, turn))
    return messages


def _results_and_text(role: str, turn: dict) -> list[dict]:
    """A turn's parts may be the results of tools, as in Anthropic's user turn and in OpenTelemetry's messages."""
    messages, others = [], []
    for part in first_of(turn, *CONTENTS):
        if isinstance(part, dict) and part.get("type") in _RESULTS:
            part = fields(part)
            content = first_of(part, "content", "response", "result", default="")
            identity = first_of(part, "tool_use_id", "tool_call_id", "id")
            messages.append(
                read_turn("tool", fields({"content": "" if content == [] else content, "tool_call_id": identity}))
            )
        else:
            others.append(part)
    return messages + ([read_turn(role, turn | {"content": others})] if others or not messages else [])


def _has_no_loss(turn: dict) -> bool:
    marks = [str(turn[name]).lower() for name in turn.keys() & _LOSS_MARKS]
    return any(mark in ("0", "0.0", "false") for mark in marks) or turn.get("masked") is True


def read_turn(role: str, turn: dict) -> dict:
    content = first_of(turn, *CONTENTS)
    reasoning = as_text(first_of(turn, *_REASONING)) if role == "assistant" else ""
    calls = _calls(turn.get("tool_calls") or turn.get("function_call"))
    if any(turn.get(name) for name in (*MEDIA, "image_url", "image_path")):
        raise Unusable(HAS_MEDIA)
    if role == "user" and turn.get("files"):
        raise Unusable("a message has attached files; put their text into the message, and remove `files`")
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        parts, content = content, ""
        for part in parts:
            part = fields(part) if isinstance(part, dict) else {"text": part}
            kind = str(part.get("type", "text")).lower()
            kind = "reasoning" if part.get("thought") is True else kind
            if kind in ("text", "input_text", "output_text"):
                content += as_text(first_of(part, "text", "value", "content", default=part))
            elif kind in _REASONING:
                reasoning += as_text(first_of(part, *_REASONING, "text", "value", "content"))
            elif kind in ("tool_call", "tool_use", "function_call"):
                calls += _calls(first_of(part, "tool_call", "value", default=part))
            elif re.search("image|audio|video", f"{kind} {part.get('modality')}"):
                raise Unusable(HAS_MEDIA)
            elif kind != "redacted_thinking":
                raise Unusable("a part of a message has an unknown type", repr(kind))
    if content is None and role != "assistant":
        raise Unusable("a message has no content or value field", f"its fields are {', '.join(turn)}")
    content = as_text(content)
    if role == "assistant" and _FOLDED.search(content):
        reasoning, content = _unfolded(content)
    message = {"role": role, "content": content}
    extras: dict[str, Any] = {name: as_text(turn.get(name)) for name in ("name", "tool_call_id") if name in turn}
    if role == "assistant":
        extras |= {"reasoning_content": reasoning, "tool_calls": calls}
        if turn.get("finish_reason") in CUT_OFF:
            extras["finish_reason"] = "length"
        elif turn.get("finish_reason") == STOP_STRING and not calls:
            extras["finish_reason"] = STOP_STRING
    context_only = role == "assistant" and _has_no_loss(turn)
    return message | {name: value for name, value in extras.items() if value} | ({"weight": 0} if context_only else {})


def _unfolded(content: str) -> tuple[str, str]:
    """The reasoning and the text of an answer that a chat interface has wrapped in HTML."""
    reasoning = ""
    if folded := _FOLDED_REASONING.match(content):
        quoted = html.unescape(folded[1]) if folded[1].startswith("&gt;") else folded[1]
        reasoning = re.sub(r"^> ?", "", quoted, flags=re.MULTILINE)
        content = content[folded.end() :]
    if other := _FOLDED.search(content):
        raise Unusable(
            "an answer holds a chat interface's HTML for its steps; log the requests at the server", other[1]
        )
    return reasoning, content


def _are_parts(content: dict | list) -> bool:
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return bool(kinds) and all(re.fullmatch(r"(\w+_)?(text|image|audio|video)(_url)?", kind) for kind in kinds)


def _functions(value: Any, what: str) -> list[tuple[dict, dict]]:
    """Calls and tools alike come one or several, bare or wrapped. Returns each as given, and unwrapped."""
    if not value:
        return []
    value = decoded(value, what)
    pairs = []
    for item in value if isinstance(value, list) else [value] if value else []:
        outer = decoded(item, what) if isinstance(item, str) else item
        inner = outer.get("function", outer) if isinstance(outer, dict) else None
        if not isinstance(inner, dict) or not isinstance(inner.get("name"), str):
            raise Unusable(f"{what} has no name", repr(item))
        pairs.append((outer, inner))
    return pairs


def _calls(value: Any) -> list[dict]:
    calls = []
    for outer, inner in _functions(value, "a tool call"):
        arguments = first_of(inner, "arguments", "parameters", "input", "args")
        arguments = decoded(arguments, "a call's `arguments`") if isinstance(arguments, str) else arguments
        if not isinstance(arguments or {}, dict):
            raise Unusable("a call's `arguments` is not an object", repr(arguments))
        identity = {"id": as_text(outer["id"])} if "id" in outer else {}
        calls.append(identity | {"type": "function", "function": {"name": inner["name"], "arguments": arguments or {}}})
    return calls


def read_tools(value: Any) -> list[dict] | None:
    tools = []
    for outer, schema in _functions(value, "a tool"):
        if outer is schema:
            schema = {name: inner for name, inner in schema.items() if name != "type"}
        schema = {"parameters" if name == "input_schema" else name: inner for name, inner in schema.items()}
        if isinstance(schema.get("parameters"), str):
            schema = schema | {"parameters": decoded(schema["parameters"], "a tool's `parameters`") or {}}
        tools.append({"type": "function", "function": schema})
    return tools or None
