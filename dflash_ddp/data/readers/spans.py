"""The request and the response in the attributes of an OpenTelemetry span."""

from typing import Any

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.logs import FAILED, as_choice
from dflash_ddp.data.readers.messages import fields, first_of
from dflash_ddp.data.readers.names import ATTRIBUTES, NAMESPACES, TRACE_IDS
from dflash_ddp.data.readers.nesting import MISSING, NOTHING, as_object, gathered, parsed, reach
from dflash_ddp.data.readers.recognizing import UNKNOWN_RESPONSE, are_text_parts, first_in

NO_CALL = "it is a step of a trace other than a model's call; export only those calls"
# Each part under its name in the GenAI conventions, then in OpenInference, then in OpenLLMetry.
_PLACES = {
    "messages": ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt"),
    "answers": ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion"),
    "tools": ("gen_ai.tool.definitions", "llm.tools", "llm.request.functions"),
    "system": ("gen_ai.system_instructions",),
    "stop": ("gen_ai.request.stop_sequences",),
    "finish_reason": ("gen_ai.response.finish_reasons.0", "llm.finish_reason"),
    "parameters": ("llm.invocation_parameters",),
    "operation": ("gen_ai.operation.name", "openinference.span.kind"),
    "error": ("error.type",),
}
_CALLS = ("chat", "text_completion", "generate_content", "LLM")
_WRAPPERS = ("message", "message_content", "tool_call", "tool", "json_schema")  # OpenInference's, around each value


def exchange_of_span(record: dict) -> dict | None:
    """None if the record is no span. Its dotted names have been gathered."""
    attributes = _attributes(record)
    if attributes.keys().isdisjoint(NAMESPACES):
        if attributes is not record and not record.keys().isdisjoint((*TRACE_IDS, "context")):
            raise Unusable(NO_CALL)
        return None
    found = {part: value for part, paths in _PLACES.items() if (value := _first_at(attributes, paths)) is not None}
    if found.get("operation", _CALLS[0]) not in _CALLS:
        raise Unusable(NO_CALL, str(found["operation"]))
    status = first_of(fields(as_object(record.get("status"))), "code", "status_code")
    if "error" in found or status in (2, "ERROR", "STATUS_CODE_ERROR"):
        raise Unusable(FAILED, str(found.get("error", "")))
    if "messages" not in found:
        if attributes is record and record.keys().isdisjoint(TRACE_IDS):
            return None
        raise Unusable("its span holds no messages; turn on the capture of message content in the instrumentation")

    request = fields(as_object(found.get("parameters")))
    request |= {part: found[part] for part in ("system", "stop") if part in found}
    request["messages"] = _bare(found["messages"])
    if "tools" in found:
        request["tools"] = _bare(found["tools"])
    if are_text_parts(parts := parsed(request.get("system"))):
        request["system"] = parts
    if "answers" not in found:
        return {"request": request}
    answers = _bare(found["answers"])
    if not isinstance(answers, list) or not all(isinstance(answer, dict) for answer in answers):
        raise Unusable(UNKNOWN_RESPONSE, repr(answers))
    choices = [as_choice({"finish_reason": found.get("finish_reason")} | fields(answer)) for answer in answers]
    return {"request": request, "response": {"choices": choices}}


def _attributes(record: dict) -> dict:
    """As nested objects. A table may have them as the record's own columns."""
    for name in ATTRIBUTES:
        given = parsed(record.get(name))
        if isinstance(given, list) and "key" in first_in(given):
            given = _from_pairs(given)
        elif isinstance(given, list) and given and all(isinstance(pair, tuple) for pair in given):  # Arrow's map
            given = {str(name): value for name, value in given}
        if isinstance(given, dict):
            return gathered(given)
    return record


def _from_pairs(pairs: Any) -> dict:
    """OTLP writes an object as a list of keys and values."""
    listed = [pair for pair in pairs if isinstance(pair, dict)] if isinstance(pairs, list) else []
    return {str(pair.get("key")): _untyped(pair.get("value")) for pair in listed}


def _untyped(value: Any) -> Any:
    """OTLP puts each value under the name of its type."""
    match fields(value) if isinstance(value, dict) else None:
        case {"kvlistvalue": dict(inner)}:
            return _from_pairs(inner.get("values"))
        case {"arrayvalue": dict(inner)}:
            return [_untyped(each) for each in parsed(inner.get("values")) or []]
        case {"intvalue": str(digits)} if digits.removeprefix("-").isdecimal() and len(digits) < 21:
            return int(digits)
        case dict(typed):
            return next(iter(typed.values()), None)
    return value


def _first_at(attributes: dict, paths: tuple[str, ...]) -> Any:
    values = (reach(attributes, path) for path in paths)
    return next((value for value in values if value is not MISSING and value not in NOTHING), None)


def _are_parts(value: Any) -> bool:
    is_other_part = isinstance(value, list) and first_in(value).get("type") in ("image_url", "tool_use", "tool_result")
    return is_other_part or are_text_parts(value)


def _bare(value: Any) -> Any:
    """A list of messages, parts, calls or tools, without the wrapper around each."""
    listed = parsed(value)
    return [_without_wrapper(each) for each in listed] if isinstance(listed, list) else value


def _without_wrapper(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    value = gathered({name: inner for name, inner in value.items() if inner is not None})
    if len(value) == 1 and (name := next(iter(value))) in _WRAPPERS:
        return _without_wrapper(parsed(value[name]) or value[name])
    if "contents" in value:
        value["content"] = _bare(value.pop("contents"))
    elif _are_parts(parts := parsed(value.get("content"))):  # An attribute can hold only text.
        value["content"] = parts
    if "tool_calls" in value:
        value["tool_calls"] = _bare(value["tool_calls"])
    return value
