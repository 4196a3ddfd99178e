"""Telling a record's shape by its columns, and reading it as a conversation."""

from dataclasses import replace
from typing import Any

from dflash_ddp.config.sections import NOT_VARIABLES, DataSettings
from dflash_ddp.data.conversation import GENERATED, HELD_OUT_MARK, SOURCE_MARK, Conversation, Entry, Unusable
from dflash_ddp.data.readers.columns import under_our_names
from dflash_ddp.data.readers.messages import (
    HAS_MEDIA,
    as_text,
    column_name,
    decoded,
    fields,
    first_of,
    read_messages,
    read_tools,
    read_turn,
)
from dflash_ddp.data.readers.names import ANSWERS, CHATS, MASKS, MEDIA, PROMPTS, SYSTEMS, VARIABLES
from dflash_ddp.data.readers.omissions import refuse_if_incomplete, refuse_if_redacted
from dflash_ddp.data.readers.recognizing import check_not_printed

_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "response"), ("question", "answer"))


def read_conversation(raw: Any, origin: str, data: DataSettings) -> Conversation:
    if not isinstance(raw, dict):
        raise Unusable("the record is not an object with named fields", repr(raw))
    refuse_if_redacted(raw)
    notes: list[str] = []
    conversation = _by_shape(under_our_names(raw, data, notes), raw, origin, notes)
    refuse_if_incomplete(conversation, raw)
    if raw.keys().isdisjoint((HELD_OUT_MARK, SOURCE_MARK, GENERATED)):
        return conversation
    source, generated = _source(raw.get(SOURCE_MARK)), _generated(raw.get(GENERATED))
    return replace(conversation, held_out=raw.get(HELD_OUT_MARK) is True, source=source, generated=generated)


def _by_shape(record: dict, raw: dict, origin: str, notes: list[str]) -> Conversation:
    if any(record[name] and record[name] != "[]" for name in record.keys() & MEDIA):
        raise Unusable(HAS_MEDIA)
    if "input_ids" in record and record.keys() & MASKS:
        return _tokens(record, origin, notes)
    label = str(record.get("label")).strip().lower()
    if label == "false" or (label == "0" and "completion" in record):
        raise Unusable("its label is false")
    if (messages := _messages(record, notes)) is not None:
        if not messages:
            raise Unusable("the conversation is empty")
        if system := first_of(record, *SYSTEMS):
            turn = read_turn("system", {"content": system})
            if messages[0]["role"] != "system":
                messages.insert(0, turn)
            elif "instructions" in record and messages[0]["content"] != turn["content"]:  # Templates take only one.
                messages[0]["content"] = f"{turn['content']}\n\n{messages[0]['content']}"
            elif messages[0]["content"] != turn["content"]:
                notes.append("a system column beside a system turn: only the turn is used")
        tools = read_tools(record.get("tools") or record.get("functions"))
        return Conversation(messages, tools, origin, notes=tuple(notes), variables=_variables(record))
    if "input_ids" in record and "text" not in record:
        return _tokens(record, origin, [*notes, "tokens without a mask: all of them have loss"])
    if text := as_text(record.get("text")):
        return Conversation([], None, origin, text=text, notes=tuple(notes))
    if empty := [name for name in raw if column_name(name) in (*CHATS, *PROMPTS, "text")]:
        raise Unusable("the conversation is empty", f"{empty[0]} holds nothing")
    raise Unusable(
        "no known shape fits; name the columns, as in 'data.columns={prompt:NAME,answer:NAME.FIELD}'",
        f"the columns are {', '.join(raw) or 'none'}",
    )


def _variables(record: dict) -> dict[str, Any]:
    """Its own, for the chat template. As in vLLM, an effort also turns thinking on."""
    variables = {name: record[name] for name in VARIABLES if name in record and "messages" in record}
    if isinstance(record.get("reasoning"), dict) and (effort := record["reasoning"].get("effort")):
        variables["reasoning_effort"] = effort
    if isinstance(record.get("thinking"), dict) and (kind := record["thinking"].get("type")):
        variables["enable_thinking"] = kind != "disabled"
    if "reasoning_effort" in variables:
        variables.setdefault("enable_thinking", variables["reasoning_effort"] != "none")
    if isinstance(variables.get("enable_thinking"), str):  # A table's cells are text.
        variables["enable_thinking"] = variables["enable_thinking"].strip().lower() not in ("false", "0")
    if "chat_template_kwargs" not in record:
        return variables
    given = decoded(record["chat_template_kwargs"], "`chat_template_kwargs`") or {}
    if not isinstance(given, dict) or given.keys() & {*NOT_VARIABLES, "chat_template"}:
        raise Unusable("`chat_template_kwargs` is not an object of the template's variables", repr(given))
    return variables | given


def _source(value: Any) -> Entry | None:
    match decoded(value, f"`{SOURCE_MARK}`"):
        case None:
            return None
        case {"place": int(place), "name": str(name)} if 0 <= place < 2**16:
            return Entry(place, name)
    raise Unusable(f"`{SOURCE_MARK}` is not as regenerate wrote it; remove that column")


def _generated(value: Any) -> dict[str, list[int]]:
    entries = (decoded(value, f"`{GENERATED}`") if isinstance(value, str) else value) or []
    if not isinstance(entries, list) or not all(isinstance(each, dict) and each.get("token_ids") for each in entries):
        raise Unusable(f"`{GENERATED}` is not as regenerate wrote it; remove that column")
    return {as_text(each.get("key")): _integers(each["token_ids"], GENERATED) for each in entries}


def _messages(record: dict, notes: list[str]) -> list[dict] | None:
    """None when the record has no column that holds a chat or a prompt."""
    chat = None
    if turns := next((record[name] for name in CHATS if record.get(name)), None):
        chat = read_messages(turns, _integers(record["loss_mask"], "loss_mask") if "loss_mask" in record else None)
    if chat and chat[-1]["role"] == "assistant":
        return chat
    chosen = record.get("chosen") if isinstance(record.get("chosen"), str | list | dict) else None
    if chat and not chosen:  # Beside a chat, a column named `answer` or `solution` is a key for marking it.
        reply = first_of(record, "response", "completion")
        return chat + (_reply(record, reply) if reply else [])
    asks = [name for name in PROMPTS if record.get(name, "") != ""]
    answers = [name for name in ANSWERS if name in record]
    usual = [(ask, answer) for ask, answer in _USUAL_PAIRS if ask in asks and answer in answers]
    ask, answer = usual[0] if usual else (next(iter(asks), ""), next(iter(answers), ""))
    if not (chat or ask or chosen):
        return _user_turns(record["turns"]) if "turns" in record and "text" not in record else None
    for name in ("completion", "chosen"):
        if isinstance(record.get(name), str):
            check_not_printed(record[name], name)

    history = [] if chat else _history(record.get("history"))
    prompt = chat or (_prompt(record, ask, answer) if ask else [])
    if chosen:
        notes.append("a preference pair: only `chosen` is used")
    elif len(answers) > 1:
        notes.append(f"several columns could be the answer: `{answer}` is used; see data.columns")
    reply = _reply(record, chosen or record[answer]) if chosen or answer else []
    if not reply:
        return history + prompt
    if reply[0]["role"] in ("system", "user") and (not prompt or prompt[-1]["role"] == "user"):
        # A whole chat, which repeats the prompt, though perhaps not its system turn.
        reply = [turn for turn in prompt[:1] if turn["role"] == "system" != reply[0]["role"]] + reply
        if reply[: len(prompt)] != prompt:
            return reply
        reply = reply[len(prompt) :]
    return history + [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + reply


def _reply(record: dict, value: Any) -> list[dict]:
    if isinstance(value, str) and "reasoning_content" in record:
        return [read_turn("assistant", {"content": value, "reasoning_content": record["reasoning_content"]})]
    return _turns("assistant", value)


def _prompt(record: dict, ask: str, answer: str) -> list[dict]:
    extra = (
        record.get("input", record.get("context") if answer == "response" else None) if ask == "instruction" else None
    )
    if extra not in (None, ""):
        return _turns("user", f"{as_text(record[ask])}\n{as_text(extra)}")
    return _turns("user", record[ask])


def _turns(role: str, value: Any) -> list[dict]:
    """One turn from text or content parts, or else the messages that the value holds."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and fields(first).keys() & {"role", "from"}:
        return read_messages(value)
    if isinstance(value, list) and len(value) > 1 and not isinstance(first, dict):
        raise Unusable("a prompt or an answer is a list of several texts", repr(value))
    return [read_turn(role, {"content": value})]


def _history(value: Any) -> list[dict]:
    pairs = decoded(value, "`history`") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unusable("`history` is not a list of [prompt, answer] pairs", repr(pairs))
    return [turn for prompt, answer in pairs for turn in _turns("user", prompt) + _turns("assistant", answer)]


def _user_turns(value: Any) -> list[dict]:
    turns = decoded(value, "`turns`")
    if not isinstance(turns, list):
        raise Unusable("`turns` is not a list", repr(turns))
    return [message for turn in turns for message in _turns("user", turn)]


def _tokens(record: dict, origin: str, notes: list[str]) -> Conversation:
    source = next((name for name in MASKS if name in record), "")
    lists = {name: _integers(record[name], name) for name in ("input_ids", source, "attention_mask") if name in record}
    ids = lists["input_ids"]
    if any(len(values) != len(ids) for values in lists.values()):
        raise Unusable("the lists differ in length", ", ".join(f"{name} {len(lists[name])}" for name in lists))
    mask = lists.get(source, [1] * len(ids))
    if source == "labels":
        if any(label not in (-100, token) for label, token in zip(mask, ids, strict=True)):
            raise Unusable("`labels` is not `input_ids` with -100 for no loss; it must not be shifted")
        mask = [int(label != -100) for label in mask]
    if not set(mask) <= {0, 1}:
        raise Unusable(f"`{source}` holds values other than 0 and 1")
    if "attention_mask" in lists:
        real = [place for place, seen in enumerate(lists["attention_mask"]) if seen]
        ids, mask = [ids[place] for place in real], [mask[place] for place in real]
    return Conversation([], None, origin, token_ids=ids, loss_mask=mask, notes=tuple(notes))


def _integers(value: Any, name: str) -> list[int]:
    values = decoded(value, f"`{name}`") if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, int | float) and item % 1 == 0 for item in values):
        raise Unusable(f"`{name}` is not a list of whole numbers")
    return list(map(int, values))
