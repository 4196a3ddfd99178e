"""Tools and calls, in the form in which they reach a chat template."""

import json
from typing import NamedTuple

NO_CALLS = "the chat template cannot render its tool calls"


class CallStyle(NamedTuple):
    """What a template may insist on in a turn that calls tools."""

    short_ids: bool
    null_content: bool
    text_arguments: bool


def as_served(tools: list[dict] | None) -> list[dict] | None:
    """As vLLM hands them on: these fields in this order, the first three even when null. Templates print them whole."""
    served = []
    for tool in tools or []:
        given = tool["function"]
        function = {name: given.get(name) for name in ("name", "description", "parameters")}
        function |= {name: given[name] for name in ("strict", "defer_loading") if given.get(name) is not None}
        served.append({"type": "function", "function": function})
    return served or None


def in_style(messages: list[dict], style: CallStyle) -> list[dict]:
    styled: list[dict] = []
    waiting: list[tuple[str | None, str]] = []  # calls with no result yet: the id in the data, and the short one
    for number, turn in enumerate(messages):
        if "tool_calls" in turn:
            calls = [call | {"function": dict(call["function"])} for call in turn["tool_calls"]]
            waiting = []
            for place, call in enumerate(calls):
                if style.text_arguments:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                if style.short_ids or "id" not in call:  # Mistral's templates want nine characters.
                    given = call.get("id", "")
                    call["id"] = given if len(given) == 9 else f"c{number:05}{place:03}"
                    waiting.append((given, call["id"]))
            turn = turn | {"tool_calls": calls, "content": turn["content"] or (None if style.null_content else "")}
        elif turn["role"] == "tool" and waiting:
            place = next((i for i, (given, _) in enumerate(waiting) if given == turn.get("tool_call_id")), 0)
            turn = turn | {"tool_call_id": waiting.pop(place)[1]}
        styled.append(turn)
    return styled
