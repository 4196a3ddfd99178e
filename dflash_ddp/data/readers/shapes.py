"""The shapes of records, such as chats, pairs, text and tokens. Columns tell the shape, and each gives a conversation.

Throughout, `raw` is a record as its file holds it, and `record` has normalized names and no nulls.
"""

import re
from dataclasses import replace
from typing import Any

from dflash_ddp.config.sections import NOT_VARIABLES, DataSettings
from dflash_ddp.data.conversation import GENERATED, HELD_OUT_MARK, SOURCE_MARK, Conversation, Entry, Unusable
from dflash_ddp.data.readers.apis import exchange_as_chat
from dflash_ddp.data.readers.detection import (
    are_items,
    are_text_parts,
    is_chat_or_turn,
    is_request,
    refuse_incomplete,
    refuse_printed_chat,
    refuse_redacted_response,
)
from dflash_ddp.data.readers.fields import (
    ANSWERS,
    CHATS,
    CONTEXT_COLUMNS,
    CONVERSATION_COLUMNS,
    LOG_COLUMNS,
    MASKS,
    MISSING,
    PROMPTS,
    RECORDINGS,
    REQUEST_HOLDERS,
    SYSTEMS,
    VARIABLES,
    as_text,
    column_name,
    columns_in_settings,
    decode_if_text,
    decode_json,
    field_at,
    fields_of,
    first_fields,
    first_of,
    has_any,
    parsed,
)
from dflash_ddp.data.readers.images import IMAGES, UNMATCHED, image_column, place_column
from dflash_ddp.data.readers.logs import find_exchange
from dflash_ddp.data.readers.messages import HAS_RECORDING, read_messages, read_tools, read_turn

_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "response"), ("question", "answer"))
_TEXT_OR_MESSAGES = {*PROMPTS, *ANSWERS, *SYSTEMS, "chosen", "choices"}  # These columns may hold either.

# RL trainers dump a prompt that was decoded without its special tokens, so that only the names of the roles are left.
_FLAT_OPENINGS = ("system\n", "user\n")
_FLAT_ENDING = re.compile(r"(?P<role>assistant|model)\n+(?P<thinks><think>\s*(?P<closed></think>\s*)?)?\Z")
_FLAT_ROLE = re.compile(r"\n(system|user|assistant|model|tool)\n")
_CANNOT_SPLIT = "it is a chat flattened to text, whose turns cannot be told apart; save its messages or its token ids"


def read_conversation(raw: Any, origin: str, data: DataSettings) -> Conversation:
    """Read one record of any shape, or raise `Unusable` with the reason to skip it."""
    if not isinstance(raw, dict):
        raise Unusable("the record is not an object with named fields", repr(raw))
    refuse_redacted_response(raw)
    notes: list[str] = []
    record = _apply_column_settings(raw, data, notes)
    columns = fields_of(raw) | record
    record = _decode_structures(find_exchange(record))
    record = _split_flattened_chat(record, notes)
    record = exchange_as_chat(record, notes)
    conversation = _read_shape(record, raw, origin, notes)
    read = _add_images(conversation, columns | record, data)
    refuse_incomplete(conversation, {name: value for name, value in raw.items() if column_name(name) not in read})
    if not has_any(raw, HELD_OUT_MARK, SOURCE_MARK, GENERATED):
        return conversation
    return replace(
        conversation,
        held_out=raw.get(HELD_OUT_MARK) is True,
        source=_read_source_mark(raw.get(SOURCE_MARK)),
        generated=_read_generated_ids(raw.get(GENERATED)),
    )


def extra_columns(raw: dict, data: DataSettings) -> dict[str, Any]:
    """Return the columns of a usable record that hold no part of its conversation, such as an id."""
    record = _decode_structures(find_exchange(_apply_column_settings(raw, data, [])))
    spare = fields_of(raw).keys() - CONVERSATION_COLUMNS - columns_in_settings(data)
    spare -= {image_column(fields_of(raw))}
    is_logged = exchange_as_chat(record, []) is not record
    if is_logged:
        loggers_own = LOG_COLUMNS | REQUEST_HOLDERS | {"input", "output"}
        spare = {name for name in spare if name == "tags" or name.partition(".")[0] not in loggers_own}
    return {name: value for name, value in raw.items() if column_name(name) in spare and not is_request(parsed(value))}


def _add_images(conversation: Conversation, record: dict, data: DataSettings) -> set[str | None]:
    """Give the conversation the images of its record's column. Return the names of the columns that this has read."""
    column = image_column(record)
    if not conversation.messages:
        if column in (IMAGES, "image"):
            raise Unusable(UNMATCHED, "a record of text or tokens cannot have images; give its messages")
        return set()
    place_column(conversation.messages, record[column] if column else None)
    return {column, column_name((data.columns or {}).get(IMAGES, ""))}


def _apply_column_settings(raw: dict, data: DataSettings, notes: list[str]) -> dict[str, Any]:
    """Return the record's fields, with those that data.columns names under the usual names."""
    record = fields_of(raw)
    if not data.columns:
        return record
    named = {ours: field_at(raw, theirs) for ours, theirs in data.columns.items()}
    if any(value is MISSING for value in named.values()):
        notes.append("the columns in data.columns are missing, so the usual names were read")
        return record
    if set(named) - {"system", "tools", "input", "images"}:
        # The setting says where the conversation is, so others are dropped.
        record = {name: record[name] for name in (*CONTEXT_COLUMNS, *VARIABLES) if name in record}
    usual = {"prompt": "instruction", "answer": "response" if "messages" in named else "answer"}
    return record | fields_of({usual.get(ours, ours): value for ours, value in named.items()})


def _decode_structures(record: dict[str, Any]) -> dict[str, Any]:
    """Decode the columns that hold messages as JSON text. Beside a plain prompt, most answers stay text."""
    structures = {}
    for name in record.keys() & _TEXT_OR_MESSAGES:
        value = parsed(record[name]) if isinstance(record[name], str) else None
        if _is_structure(value):
            structures[name] = value
    if not structures:
        return record
    has_plain_prompt = any(name in record and name not in structures for name in PROMPTS)
    if has_plain_prompt:
        structures = {name: value for name, value in structures.items() if name == "completion" or name not in ANSWERS}
    return record | structures


def _is_structure(value: Any) -> bool:
    """Say whether the value holds messages, the items or choices of a response, or parts of text."""
    first = first_fields(value)
    if not first:
        return False
    is_choice = "message" in first and "finish_reason" in first
    return is_chat_or_turn(value) or is_choice or are_items(value) or are_text_parts(value)


def _split_flattened_chat(record: dict, notes: list[str]) -> dict:
    """Turn a prompt that is a chat flattened to text back into messages. Any other record is returned as it is."""
    column = next((name for name in PROMPTS if record.get(name)), None)
    text = record[column] if column else None
    if not isinstance(text, str) or not text.startswith(_FLAT_OPENINGS):
        return record
    ending = _FLAT_ENDING.search(text)
    if not ending or any(record.get(name) for name in CHATS):
        return record

    changes: dict = {column: _flattened_messages(text, ending)}
    for name in ANSWERS:
        answer = record.get(name)
        if not isinstance(answer, str):
            continue
        if f"\n{ending['role']}\n" in answer:  # This is a rollout of several turns, with the tools' results inside.
            raise Unusable(_CANNOT_SPLIT, f"`{name}` holds further turns")
        if ending["thinks"] and not ending["closed"]:
            changes[name] = ending["thinks"] + answer
    if ending["closed"]:
        changes["chat_template_kwargs"] = {"enable_thinking": False}
    notes.append("a chat flattened to text: split into turns at the roles' names")
    return record | changes


def _flattened_messages(text: str, ending: re.Match[str]) -> list[dict]:
    history = text[: ending.start()]
    # A template that puts a blank line after a role puts nothing before it, so a text may run into the next role.
    if not history.endswith("\n") or text.partition("\n")[2].startswith("\n"):
        raise Unusable(_CANNOT_SPLIT, repr(text[:60]))
    _, *pieces = _FLAT_ROLE.split("\n" + history[:-1])  # Roles and contents alternate.
    roles = pieces[2::2] if text.startswith("system") else pieces[::2]
    if roles != ["user", ending["role"]] * (len(roles) // 2) + ["user"]:
        raise Unusable(_CANNOT_SPLIT, f"its roles are {', '.join(roles)}")
    return [{"role": role, "content": content} for role, content in zip(pieces[::2], pieces[1::2], strict=True)]


def _read_shape(record: dict, raw: dict, origin: str, notes: list[str]) -> Conversation:
    if any(record[name] and record[name] != "[]" for name in record.keys() & RECORDINGS):
        raise Unusable(HAS_RECORDING)
    if "input_ids" in record and has_any(record, *MASKS):
        return _read_tokens(record, origin, notes)
    label = str(record.get("label")).strip().lower()
    if label == "false" or (label == "0" and "completion" in record):
        raise Unusable("its label is false")

    messages = _read_chat_or_pair(record, notes)
    if messages is not None:
        if not messages:
            raise Unusable("the conversation is empty")
        _add_system_column(messages, record, notes)
        tools = read_tools(record.get("tools") or record.get("functions"))
        return Conversation(messages, tools, origin, notes=tuple(notes), variables=_read_variables(record))
    if "input_ids" in record and "text" not in record:
        return _read_tokens(record, origin, [*notes, "tokens without a mask: all of them have loss"])
    if text := as_text(record.get("text")):
        return Conversation([], None, origin, text=text, notes=tuple(notes))
    for name in raw:
        if column_name(name) in (*CHATS, *PROMPTS, "text"):
            raise Unusable("the conversation is empty", f"{name} holds nothing")
    raise Unusable(
        "no known shape fits; name the columns, as in 'data.columns={prompt:NAME,answer:NAME.FIELD}'",
        f"the columns are {', '.join(raw) or 'none'}",
    )


def _read_chat_or_pair(record: dict, notes: list[str]) -> list[dict] | None:
    """Return the record's messages, or None if it has no column with a chat or a prompt."""
    chat = _read_chat(record)
    if chat and chat[-1]["role"] == "assistant":
        return chat
    chosen = record.get("chosen") if isinstance(record.get("chosen"), str | list | dict) else None
    if chat and not chosen:  # Beside a chat, a column named `answer` or `solution` is a reference for grading.
        answer = first_of(record, "response", "completion")
        return chat + _read_answer(record, answer) if answer else chat
    prompt_column, answer_column = _pair_of_columns(record)
    if not (chat or prompt_column or chosen):
        return _read_user_turns(record["turns"]) if "turns" in record and "text" not in record else None
    for name in ("completion", "chosen"):
        if isinstance(record.get(name), str):
            refuse_printed_chat(record[name], name)

    history = [] if chat else _read_history(record.get("history"))
    prompt = chat or _read_prompt(record, prompt_column, answer_column)
    reply = []
    if chosen:
        notes.append("a preference pair: only `chosen` is used")
        reply = _read_answer(record, chosen)
    elif answer_column:
        if len(record.keys() & ANSWERS) > 1:
            notes.append(f"several columns could be the answer: `{answer_column}` is used; see data.columns")
        reply = _read_answer(record, record[answer_column])
    return _join_pair(history, prompt, reply)


def _read_chat(record: dict) -> list[dict]:
    for name in CHATS:
        if record.get(name):
            loss_mask = _integers(record["loss_mask"], "loss_mask") if "loss_mask" in record else None
            return read_messages(record[name], loss_mask)
    return []


def _pair_of_columns(record: dict) -> tuple[str, str]:
    """Return the names of the prompt's column and the answer's column. A name is empty if there is no such column."""
    prompts = [name for name in PROMPTS if record.get(name, "") != ""]
    answers = [name for name in ANSWERS if name in record]
    for prompt, answer in _USUAL_PAIRS:
        if prompt in prompts and answer in answers:
            return prompt, answer
    return next(iter(prompts), ""), next(iter(answers), "")


def _join_pair(history: list[dict], prompt: list[dict], reply: list[dict]) -> list[dict]:
    """Join the parts of a pair into one chat. Answers inside the prompt are only context, and get no loss."""
    if not reply:
        return history + prompt
    if reply[0]["role"] in ("system", "user") and (not prompt or prompt[-1]["role"] == "user"):
        # The reply is a whole chat. It repeats the prompt, though perhaps without the system turn.
        if prompt and prompt[0]["role"] == "system" and reply[0]["role"] != "system":
            reply = [prompt[0], *reply]
        if reply[: len(prompt)] != prompt:
            return reply
        reply = reply[len(prompt) :]
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    return history + context + reply


def _read_prompt(record: dict, prompt_column: str, answer_column: str) -> list[dict]:
    if not prompt_column:
        return []
    if prompt_column == "instruction":  # Alpaca continues an instruction in `input`, and Dolly in `context`.
        context = record.get("context") if answer_column == "response" else None
        rest = record.get("input", context)
        if rest not in (None, ""):
            return _read_turns("user", f"{as_text(record['instruction'])}\n{as_text(rest)}")
    return _read_turns("user", record[prompt_column])


def _read_answer(record: dict, value: Any) -> list[dict]:
    if isinstance(value, str) and "reasoning_content" in record:
        return [read_turn("assistant", {"content": value, "reasoning_content": record["reasoning_content"]})]
    return _read_turns("assistant", value)


def _read_turns(role: str, value: Any) -> list[dict]:
    """Return the messages that the value holds, or else one turn of this role from its text or content parts."""
    if has_any(first_fields(value), "role", "from"):
        return read_messages(value)
    if isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict):
        raise Unusable("a prompt or an answer is a list of several texts", repr(value))
    return [read_turn(role, {"content": value})]


def _read_history(value: Any) -> list[dict]:
    pairs = decode_json(value, "`history`") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unusable("`history` is not a list of [prompt, answer] pairs", repr(pairs))
    messages = []
    for prompt, answer in pairs:
        messages += _read_turns("user", prompt)
        messages += _read_turns("assistant", answer)
    return messages


def _read_user_turns(value: Any) -> list[dict]:
    turns = decode_json(value, "`turns`")
    if not isinstance(turns, list):
        raise Unusable("`turns` is not a list", repr(turns))
    return [message for turn in turns for message in _read_turns("user", turn)]


def _add_system_column(messages: list[dict], record: dict, notes: list[str]) -> None:
    system = first_of(record, *SYSTEMS)
    if not system:
        return
    turn = read_turn("system", {"content": system})
    first = messages[0]
    if first["role"] != "system":
        messages.insert(0, turn)
    elif first["content"] == turn["content"] and IMAGES not in turn:
        return
    elif "instructions" in record and IMAGES not in turn:
        # The Responses API sends both, but a template takes only one system turn.
        first["content"] = f"{turn['content']}\n\n{first['content']}"
    else:
        notes.append("a system column beside a system turn: only the turn is used")


def _read_variables(record: dict) -> dict[str, Any]:
    """Return the record's own variables for the chat template. As in vLLM, a reasoning effort turns thinking on."""
    variables = {}
    if "messages" in record:
        variables = {name: record[name] for name in VARIABLES if name in record}
    reasoning = record.get("reasoning")
    if isinstance(reasoning, dict) and reasoning.get("effort"):
        variables["reasoning_effort"] = reasoning["effort"]
    thinking = record.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type"):
        variables["enable_thinking"] = thinking["type"] != "disabled"
    if "reasoning_effort" in variables:
        variables.setdefault("enable_thinking", variables["reasoning_effort"] != "none")
    if isinstance(variables.get("enable_thinking"), str):  # A table's cells are text.
        variables["enable_thinking"] = variables["enable_thinking"].strip().lower() not in ("false", "0")
    if "chat_template_kwargs" not in record:
        return variables
    given = decode_json(record["chat_template_kwargs"], "`chat_template_kwargs`") or {}
    if not isinstance(given, dict) or has_any(given, *NOT_VARIABLES, "chat_template"):
        raise Unusable("`chat_template_kwargs` is not an object of the template's variables", repr(given))
    return variables | given


def _read_tokens(record: dict, origin: str, notes: list[str]) -> Conversation:
    mask_column = next((name for name in MASKS if name in record), "")
    columns = [name for name in ("input_ids", mask_column, "attention_mask") if name in record]
    lists = {name: _integers(record[name], name) for name in columns}
    ids = lists["input_ids"]
    if any(len(values) != len(ids) for values in lists.values()):
        raise Unusable("the lists differ in length", ", ".join(f"{name} {len(lists[name])}" for name in lists))
    mask = lists.get(mask_column, [1] * len(ids))
    if mask_column == "labels":
        if any(label not in (-100, token) for label, token in zip(mask, ids, strict=True)):
            raise Unusable("`labels` is not `input_ids` with -100 for no loss; it must not be shifted")
        mask = [0 if label == -100 else 1 for label in mask]
    if not set(mask) <= {0, 1}:
        raise Unusable(f"`{mask_column}` holds values other than 0 and 1")
    if "attention_mask" in lists:
        unpadded = [place for place, attended in enumerate(lists["attention_mask"]) if attended]
        ids = [ids[place] for place in unpadded]
        mask = [mask[place] for place in unpadded]
    return Conversation([], None, origin, token_ids=ids, loss_mask=mask, notes=tuple(notes))


def _read_source_mark(value: Any) -> Entry | None:
    match decode_json(value, f"`{SOURCE_MARK}`"):
        case None:
            return None
        case {"place": int(place), "name": str(name)} if 0 <= place < 2**16:
            return Entry(place, name)
    raise Unusable(f"`{SOURCE_MARK}` is not as regenerate wrote it; remove that column")


def _read_generated_ids(value: Any) -> dict[str, list[int]]:
    entries = decode_if_text(value, f"`{GENERATED}`") or []
    if not isinstance(entries, list) or not all(isinstance(each, dict) and each.get("token_ids") for each in entries):
        raise Unusable(f"`{GENERATED}` is not as regenerate wrote it; remove that column")
    return {as_text(entry.get("key")): _integers(entry["token_ids"], GENERATED) for entry in entries}


def _integers(value: Any, name: str) -> list[int]:
    values = decode_if_text(value, f"`{name}`")
    if not isinstance(values, list) or not all(isinstance(item, int | float) and item % 1 == 0 for item in values):
        raise Unusable(f"`{name}` is not a list of whole numbers")
    return list(map(int, values))
