"""One conversation as each kind of log and data set writes it. It is given in OpenAI's form, with ids on its calls."""

import json


def on_the_wire(turn):
    calls = [
        call | {"function": call["function"] | {"arguments": _arguments(call)}} for call in turn.get("tool_calls", [])
    ]
    return turn | ({"tool_calls": calls, "content": turn["content"] or None} if calls else {})


def _arguments(call):
    return json.dumps(call["function"]["arguments"])


def request(messages, tools):
    return {"model": "m", "messages": list(map(on_the_wire, messages[:-1])), "tools": tools}


def completion(turn, finish="stop"):
    return {"id": "1", "choices": [{"index": 0, "message": on_the_wire(turn), "finish_reason": finish}]}


def sharegpt(messages, tools):
    roles, turns = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}, []
    for turn in messages:
        turns.append(
            {"from": roles[turn["role"]], "value": turn["content"], "reasoning": turn.get("reasoning_content")}
        )
        if calls := turn.get("tool_calls"):
            turns.append({"from": "function_call", "value": json.dumps([call["function"] for call in calls])})
    return {"conversations": turns, "tools": json.dumps([tool["function"] for tool in tools])}


def anthropic(messages, tools):
    turns = []
    for turn in messages[1:]:
        if turn["role"] == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": _text(turn, "text")}]
        else:
            thinking = {"type": "thinking", "thinking": turn.get("reasoning_content"), "signature": "s"}
            blocks = [thinking] * ("reasoning_content" in turn) + _text(turn, "text")
        for call in turn.get("tool_calls", []):
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        role = "assistant" if turn["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    schemas = [
        {name.replace("parameters", "input_schema"): each for name, each in tool["function"].items()} for tool in tools
    ]
    return {"system": _text(messages[0], "text"), "messages": turns, "tools": schemas}


def anthropic_exchange(messages, tools):
    asked = anthropic(messages, tools)
    return asked, asked["messages"].pop() | {"type": "message", "stop_reason": "end_turn"}


def responses(messages, tools):
    def items(turn):
        if turn["role"] == "tool":
            yield {"type": "function_call_output", "call_id": turn["tool_call_id"], "output": turn["content"]}
            return
        if "reasoning_content" in turn:
            yield {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": turn["reasoning_content"]}],
            }
        if turn["content"]:
            kind = "output_text" if turn["role"] == "assistant" else "input_text"
            yield {"type": "message", "role": turn["role"], "content": _text(turn, kind)}
        for call in turn.get("tool_calls", []):
            name = call["function"]["name"]
            yield {
                "type": "function_call",
                "id": "fc",
                "call_id": call["id"],
                "name": name,
                "arguments": _arguments(call),
            }

    asked = {"instructions": messages[0]["content"], "input": [item for turn in messages[1:-1] for item in items(turn)]}
    return asked | {"tools": [{"type": "function", **tool["function"]} for tool in tools]}, {
        "output": list(items(messages[-1]))
    }


def _text(turn, kind):
    return [{"type": kind, "text": turn["content"]}] if turn["content"] else []


def _logged(asked, answered):
    return [{"request": asked, "response": answered}]


def _batch(number, asked, answered):
    result = {"id": "r", "custom_id": number, "response": {"status_code": 200, "body": answered}, "error": None}
    return [result, {"custom_id": number, "method": "POST", "url": "/v1", "body": asked}]


def _anthropic_batch(number, asked, answered):
    return [
        {"custom_id": number, "params": asked},
        {"custom_id": number, "result": {"type": "succeeded", "message": answered}},
    ]


# Each gives the records of conversation number `n`, with the messages `m` and the tools `t`.
FORMATS = {
    "messages": lambda n, m, t: [{"messages": list(map(on_the_wire, m)), "tools": t}],
    "sharegpt": lambda n, m, t: [sharegpt(m, t)],
    "log": lambda n, m, t: _logged(request(m, t), completion(m[-1])),
    "log of texts": lambda n, m, t: _logged(json.dumps(request(m, t)), json.dumps(completion(m[-1]))),
    "flat log": lambda n, m, t: [request(m, t) | {"response": completion(m[-1])}],
    "merged log": lambda n, m, t: [request(m, t) | completion(m[-1])],
    "batch": lambda n, m, t: _batch(n, request(m, t), completion(m[-1])),
    "responses": lambda n, m, t: [{name: each for part in responses(m, t) for name, each in part.items()}],
    "responses log": lambda n, m, t: _logged(*responses(m, t)),
    "responses batch": lambda n, m, t: _batch(n, *responses(m, t)),
    "anthropic": lambda n, m, t: [anthropic(m, t)],
    "anthropic log": lambda n, m, t: _logged(*anthropic_exchange(m, t)),
    "anthropic batch": lambda n, m, t: _anthropic_batch(n, *anthropic_exchange(m, t)),
}
