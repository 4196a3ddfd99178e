"""Messages, tool calls and tools, read from any data set's spelling into OpenAI's form."""

import html
import json
import re
from typing import Any

from dflash_ddp.data.conversation import STOP_STRING, Unusable
from dflash_ddp.data.readers.fields import (
    RECORDINGS,
    as_list,
    as_text,
    column_name,
    decode_if_text,
    decode_json,
    fields_of,
    first_of,
)
from dflash_ddp.data.readers.images import IMAGES, Given, given_in, with_own_images
from dflash_ddp.images.marks import MARK

CONTENTS = ("content", "value", "text", "parts")  # the names of a message's content
# Servers give these reasons to finish when an answer reached a limit on its length.
CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
HAS_RECORDING = "it holds audio or video"

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_RESULT_PARTS = ("tool_result", "tool_call_response")
# Other trainers mark a turn as having no loss by setting one of these to 0 or false.
_LOSS_MARKS = {"weight", "loss", "train", "training", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"}
# Open WebUI stores an answer as it displays it, with the quoted reasoning and each call in a <details> element.
_DETAILS = re.compile(r'<details type="(\w+)" done="')
_REASONING_DETAILS = re.compile(
    r'\s*<details type="reasoning" done="[^>]*>\s*<summary>[^<]*</summary>\n?(.*?)\n?^</details>\n*',
    re.DOTALL | re.MULTILINE,
)


def read_messages(turns: Any, loss_mask: list[int] | None = None) -> list[dict]:
    """Read a chat. `loss_mask`, if it is given, has one number for each turn."""
    turns = listed_turns(turns)
    if loss_mask is not None and len(loss_mask) != len(turns):
        raise Unusable("`loss_mask` does not have one number for each message", f"{len(loss_mask)} for {len(turns)}")
    messages: list[dict] = []
    for place, given in enumerate(turns):
        role, turn = _role_and_fields(given)
        if loss_mask and not loss_mask[place]:
            turn["weight"] = 0
        if role == "call":
            _append_calls(messages, turn)
        elif role in ("user", "tool") and isinstance(first_of(turn, *CONTENTS), list):
            messages += _split_off_results(role, turn)
        else:
            messages.append(read_turn(role, turn))
    return messages


def read_turn(role: str, turn: dict) -> dict:
    """Read one message, whose field names are already normalized."""
    content = first_of(turn, *CONTENTS)
    reasoning = as_text(first_of(turn, *_REASONING)) if role == "assistant" else ""
    calls = _read_calls(turn.get("tool_calls") or turn.get("function_call"))
    if any(turn.get(name) for name in RECORDINGS):
        raise Unusable(HAS_RECORDING)
    if role == "user" and turn.get("files"):
        raise Unusable("a message has attached files; put their text into the message, and remove `files`")

    if role == "tool" and isinstance(content, dict | list) and not _are_typed_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    images: list[Given | None] = []
    if isinstance(content, list):
        content, more_reasoning, more_calls, images = _read_parts(content)
        reasoning += more_reasoning
        calls += more_calls
    if content is None and role != "assistant":
        raise Unusable("a message has no content or value field", f"its fields are {', '.join(turn)}")
    content, images = with_own_images(turn, as_text(content), images)
    if images and role == "assistant":
        raise Unusable("an image is part of an answer")
    if role == "assistant" and _DETAILS.search(content):
        reasoning, content = _without_html(content)

    optional: dict[str, Any] = {name: as_text(turn[name]) for name in ("name", "tool_call_id") if name in turn}
    optional[IMAGES] = images
    if role == "assistant":
        optional["reasoning_content"] = reasoning
        optional["tool_calls"] = calls
        optional["finish_reason"] = _finish_reason(turn, has_calls=bool(calls))
    message: dict[str, Any] = {"role": role, "content": content}
    message |= {name: value for name, value in optional.items() if value}
    if role == "assistant" and _has_no_loss(turn):
        message["weight"] = 0
    return message


def read_tools(value: Any) -> list[dict] | None:
    tools = []
    for wrapper, schema in _functions(value, "a tool"):
        if wrapper is schema:
            schema = {name: inner for name, inner in schema.items() if name != "type"}
        schema = {"parameters" if name == "input_schema" else name: inner for name, inner in schema.items()}
        if isinstance(schema.get("parameters"), str):
            schema["parameters"] = decode_json(schema["parameters"], "a tool's `parameters`") or {}
        tools.append({"type": "function", "function": schema})
    return tools or None


def listed_turns(turns: Any) -> list:
    """Return the turns of a chat that may be JSON text, or a single turn."""
    return as_list(decode_if_text(turns, "the conversation"))


def role_of(turn: dict) -> str | None:
    """Return our name for the turn's role, or None if we do not know the role."""
    return _ROLES.get(column_name(str(first_of(turn, "role", "from"))))


def _role_and_fields(given: Any) -> tuple[str, dict]:
    turn = decode_if_text(given, "a message")
    if not isinstance(turn, dict):
        raise Unusable("a message is not an object with a role and content", repr(turn))
    turn = fields_of(turn)
    name = first_of(turn, "role", "from")
    if name is None:
        raise Unusable("a message has no role or from field", f"its fields are {', '.join(turn)}")
    role = role_of(turn)
    if role is None:
        raise Unusable("a role is unknown", repr(name))
    return role, turn


def _append_calls(messages: list[dict], turn: dict) -> None:
    """Add a turn that holds only calls. It joins an answer before it, as the target writes both in one turn."""
    calls = _read_calls(first_of(turn, "content", "value"))
    if messages and messages[-1]["role"] == "assistant":
        messages[-1].setdefault("tool_calls", []).extend(calls)
        if _has_no_loss(turn):
            messages[-1]["weight"] = 0
    else:
        answer = read_turn("assistant", turn | {"content": ""})
        messages.append(answer | {"tool_calls": calls})


def _split_off_results(role: str, turn: dict) -> list[dict]:
    """Give each tool result among a turn's parts its own message. Anthropic and OpenTelemetry store results so."""
    messages = []
    other_parts = []
    for part in first_of(turn, *CONTENTS):
        if isinstance(part, dict) and part.get("type") in _RESULT_PARTS:
            part = fields_of(part)
            content = first_of(part, "content", "response", "result", default="")
            call_id = first_of(part, "tool_use_id", "tool_call_id", "id")
            result = {"content": "" if content == [] else content, "tool_call_id": call_id}
            messages.append(read_turn("tool", fields_of(result)))
        else:
            other_parts.append(part)
    if other_parts or not messages:
        messages.append(read_turn(role, turn | {"content": other_parts}))
    return messages


def _read_parts(parts: list) -> tuple[str, str, list[dict], list[Given | None]]:
    """Return the text, the reasoning, the tool calls and the images in a message's list of parts."""
    text = ""
    reasoning = ""
    calls = []
    images = []
    for given in parts:
        part = fields_of(given) if isinstance(given, dict) else {"text": given}
        kind = _kind_of(part)
        if kind in ("text", "input_text", "output_text"):
            text += as_text(first_of(part, "text", "value", "content", default=part))
        elif kind in _REASONING:
            reasoning += as_text(first_of(part, *_REASONING, "text", "value", "content"))
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _read_calls(first_of(part, "tool_call", "value", default=part))
        elif re.search("audio|video", f"{kind} {part.get('modality')}"):
            raise Unusable(HAS_RECORDING)
        elif "image" in f"{kind} {part.get('modality')}":
            text += MARK
            images.append(given_in(part))
        elif kind != "redacted_thinking":
            raise Unusable("a part of a message has an unknown type", repr(kind))
    return text, reasoning, calls, images


def _kind_of(part: dict) -> str:
    """Qwen's own examples leave the type out."""
    if part.get("thought") is True:
        return "reasoning"
    return str(part.get("type", "image" if part.keys() & {"image", "image_url"} else "text")).lower()


def _are_typed_parts(content: dict | list) -> bool:
    """Say whether a tool's result is a list of content parts, and not some other JSON that the tool returned."""
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return bool(kinds) and all(re.fullmatch(r"(\w+_)?(text|image|audio|video)(_url)?", kind) for kind in kinds)


def _without_html(content: str) -> tuple[str, str]:
    """Return the reasoning and the text of an answer that a chat interface has wrapped in HTML."""
    reasoning = ""
    if found := _REASONING_DETAILS.match(content):
        quoted = html.unescape(found[1]) if found[1].startswith("&gt;") else found[1]
        reasoning = re.sub(r"^> ?", "", quoted, flags=re.MULTILINE)
        content = content[found.end() :]
    if other := _DETAILS.search(content):
        reason = "an answer holds a chat interface's HTML for its steps; log the requests at the server"
        raise Unusable(reason, other[1])
    return reasoning, content


def _finish_reason(turn: dict, has_calls: bool) -> str | None:
    """Return the reason to finish only if it means that the target did not write its stop token."""
    if turn.get("finish_reason") in CUT_OFF:
        return "length"
    if turn.get("finish_reason") == STOP_STRING and not has_calls:
        return STOP_STRING
    return None


def _has_no_loss(turn: dict) -> bool:
    marks = [str(turn[name]).lower() for name in turn.keys() & _LOSS_MARKS]
    return any(mark in ("0", "0.0", "false") for mark in marks) or turn.get("masked") is True


def _read_calls(value: Any) -> list[dict]:
    calls = []
    for wrapper, function in _functions(value, "a tool call"):
        given = first_of(function, "arguments", "parameters", "input", "args")
        arguments = decode_if_text(given, "a call's `arguments`") or {}
        if not isinstance(arguments, dict):
            raise Unusable("a call's `arguments` is not an object", repr(arguments))
        call_id = {"id": as_text(wrapper["id"])} if "id" in wrapper else {}
        calls.append(call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _functions(value: Any, what: str) -> list[tuple[dict, dict]]:
    """Return each call or tool as its wrapper and the function inside. A bare function is its own wrapper."""
    items = decode_json(value, what) if value else None
    pairs = []
    for item in as_list(items or []):
        wrapper = decode_if_text(item, what)
        function = wrapper.get("function", wrapper) if isinstance(wrapper, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable(f"{what} has no name", repr(item))
        pairs.append((wrapper, function))
    return pairs
