"""One conversation as each kind of log and data set writes it. It is given in OpenAI's form, with ids on its calls."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq


def saved(folder, container, rows):
    """A table's cell holds a structure as JSON text."""
    path, names = folder / f"rows.{container}", list(dict.fromkeys(name for row in rows for name in row))
    cells = [
        {name: each if isinstance(each := row.get(name), str | None) else json.dumps(each) for name in names}
        for row in rows
    ]
    if container == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([names, *(row.values() for row in cells)])
    elif container == "parquet":
        pq.write_table(pa.Table.from_pylist(cells), path)
    elif container == "json":
        path.write_text(json.dumps(rows, ensure_ascii=False, indent=1), encoding="utf-8")
    else:
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    return path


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
            blocks = [thinking] if "reasoning_content" in turn else []
            blocks += _text(turn, "text")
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


def langfuse(messages, tools):
    asked, answer = request(messages, tools), on_the_wire(messages[-1])
    return {"traceId": "t", "type": "GENERATION", "input": json.dumps(asked), "output": json.dumps(answer)}


def litellm(messages, tools):
    sent, answered = request(messages, tools)["messages"], completion(messages[-1])
    return {"status": "success", "messages": sent, "response": answered, "model_parameters": {"tools": tools}}


def litellm_spend(messages, tools):
    return {"messages": {}, "proxy_server_request": request(messages, tools), "response": completion(messages[-1])}


def otel_span(messages, tools):
    """By the GenAI conventions, where a message has parts."""

    def with_parts(turn):
        if turn["role"] == "tool":
            result = {"type": "tool_call_response", "id": turn["tool_call_id"], "response": turn["content"]}
            return {"role": "tool", "parts": [result]}
        said = {"reasoning": turn.get("reasoning_content"), "text": turn["content"]}
        parts = [{"type": kind, "content": text} for kind, text in said.items() if text]
        parts += [{"type": "tool_call", "id": call["id"], **call["function"]} for call in turn.get("tool_calls", [])]
        return {"role": turn["role"], "parts": parts}

    turns = list(map(with_parts, messages))
    attributes = {
        "gen_ai.system_instructions": turns.pop(0)["parts"] if turns[0]["role"] == "system" else [],
        "gen_ai.input.messages": turns[:-1],
        "gen_ai.output.messages": [turns[-1] | {"finish_reason": "stop"}],
        "gen_ai.tool.definitions": [{"type": "function", **tool["function"]} for tool in tools],
    }
    return {"trace_id": "t", "attributes": {name: json.dumps(value) for name, value in attributes.items()}}


def otlp(span):
    """A line of the OpenTelemetry Collector's file."""
    attributes = [{"key": name, "value": {"stringValue": value}} for name, value in span["attributes"].items()]
    spans = [{"traceId": "t", "attributes": attributes, "status": {}}]
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {}, "spans": spans}]}]}


def indexed_span(messages, tools):
    """By OpenLLMetry's conventions, with one attribute for each field of each message."""
    turns = list(map(on_the_wire, messages))
    functions = json.dumps([tool["function"] for tool in tools])
    nested = {"gen_ai": {"prompt": turns[:-1], "completion": turns[-1:]}, "llm": {"request": {"functions": functions}}}
    return {"attributes": dict(_dotted(nested))}


def openinference_span(messages, tools):
    def wrapped(turn):
        return {"message": turn | {"tool_calls": [{"tool_call": call} for call in turn.get("tool_calls", [])]}}

    turns = [wrapped(on_the_wire(turn)) for turn in messages]
    schemas = [{"tool": {"json_schema": json.dumps(tool)}} for tool in tools]
    nested = {"llm": {"input_messages": turns[:-1], "output_messages": turns[-1:], "tools": schemas}}
    return {"attributes": dict(_dotted(nested)) | {"openinference.span.kind": "LLM", "input.value": "unused"}}


def _dotted(value, path=()):
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _dotted(inner, (*path, str(step)))
    elif value is not None:
        yield ".".join(path), value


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
    "langfuse": lambda n, m, t: [langfuse(m, t)],
    "litellm": lambda n, m, t: [litellm(m, t)],
    "litellm spend": lambda n, m, t: [litellm_spend(m, t)],
    "span": lambda n, m, t: [otel_span(m, t)],
    "otlp": lambda n, m, t: [otlp(otel_span(m, t))],
    "openllmetry": lambda n, m, t: [indexed_span(m, t)],
    "openinference": lambda n, m, t: [openinference_span(m, t)],
}
