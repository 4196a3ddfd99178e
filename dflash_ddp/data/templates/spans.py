"""Which characters of a rendered conversation the target would write itself.

A turn starts where its serving prompt ends. But a template may rewrite history (it drops old reasoning, or moves the
system prompt), so that prompt need not be a prefix of the whole text. The two are therefore lined up at the message
before the turn, which is found in both by a mark put into its content.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.templates.chat_template import NO_CALLS, Template, shared_start, split_reasoning

NO_ANSWER = "it has a prompt and no answer"
_NOT_FOUND = "its answers cannot be told from its prompts in the chat template's text"
_EMPTY_REASONING = re.compile(r"(\s*(<think>\s*)?</think>\n*)?")


@dataclass(frozen=True)
class Rendered:
    text: str
    # Characters with loss: start and stop, in order. Each costs a rendering, so they are found only as they are read.
    spans: Iterable[tuple[int, int]]
    prompt: str  # what a server would feed the target before the first of them
    notes: list[str]  # for the report; reading `spans` adds to them


def render_chat(template: Template, conversation: Conversation) -> Rendered:
    given, tools = conversation.messages, conversation.tools
    turns = _trained_turns(given)
    if len(given) == 2 and "tool_calls" not in given[1] and (ready := template.ready_prompt(given[:1])):
        return _join(template, ready, given[1])
    messages = template.adapt(given)
    text = template.render(messages, tools)
    prompt = template.render(messages[: turns[0]], tools, prompt=True)
    if turns == [len(messages) - 1] and text.startswith(prompt):
        bounds = iter([(len(prompt), len(text))])
    else:
        bounds = _line_up(template, messages, tools, turns, text)
    notes: list[str] = []
    if tools and tools[0]["function"]["name"] not in prompt:
        notes.append("the chat template does not show the tools")
    spans = (
        _answer(template, text, start, limit, given[turn], messages[turn], notes)
        for turn, (start, limit) in zip(turns, bounds, strict=True)
    )
    return Rendered(text, spans, prompt, notes)


def render_text(template: Template, text: str) -> Rendered | None:
    """Text that is already a chat in this template's markers, masked by them. None for any other text."""
    if not template.tokenizer.chat_template or not template.header.strip() or template.header not in text:
        return None
    text, spans = template.with_bos(text), []
    found = [match.start() for match in re.finditer(re.escape(template.header), text)]
    for header, following in zip(found, [*found[1:], len(text)], strict=True):
        start = header + len(shared_start(template.lead_in, text[header : header + len(template.lead_in) + 1]))
        start = _after_empty_reasoning(text, start)
        limit = min(following + len(template.header), len(text))
        stop = _after_first(template.ends, text, start, limit) or (len(text) if following == len(text) else start)
        if start < stop:
            spans.append((start, stop))
    if not spans:
        raise Unusable(NO_ANSWER)
    return Rendered(text, spans, text[: spans[0][0]], ["text that is already a chat: masked by its markers"])


def _trained_turns(messages: list[dict]) -> list[int]:
    # A greeting before the user's first turn is set by the application, not written by the target.
    first = next((place for place, turn in enumerate(messages) if turn["role"] == "user"), 0)
    answers = [
        place
        for place, turn in enumerate(messages)
        if turn["role"] == "assistant"
        and (turn["content"].strip() or turn.keys() & {"tool_calls", "reasoning_content"})
    ]
    if not answers:
        raise Unusable(NO_ANSWER)
    if turns := [place for place in answers if place > first and messages[place].get("weight") != 0]:
        return turns
    raise Unusable("each of its answers has weight 0, or comes before any prompt")


def _join(template: Template, prompt: str, answer: dict) -> Rendered:
    text = prompt + answer["content"]
    if "finish_reason" not in answer and not text.rstrip().endswith(template.ends):
        text += "".join(template.ends[:1])
    note = "a prompt that holds the template's markers: not wrapped again"
    return Rendered(text, [(len(prompt), len(text))], prompt, [note])


def _line_up(
    template: Template, messages: list[dict], tools: list[dict] | None, turns: list[int], text: str
) -> Iterator[tuple[int, int]]:
    """For each turn, where it starts in `text`, and where the next message's content does."""
    stem = next(stem for number in count() if (stem := f"MARK{number}X") not in text)
    mark = re.compile(rf"{stem}(\d+)X")
    marked = list(messages)
    for place in {near for turn in turns for near in (turn - 1, turn + 1) if near < len(messages)}:
        content = messages[place]["content"] or ""
        # After the blanks that a template may trim, and after a tag that it may look for.
        at = re.match(r"\s*(<tool_response>)?", content).end()  # type: ignore[union-attr]
        marked[place] = messages[place] | {"content": f"{content[:at]}{stem}{place}X{content[at:]}"}
    pieces = mark.split(template.render(marked, tools))
    if "".join(pieces[::2]) != text:
        raise Unusable(_NOT_FOUND)
    where, at = {len(messages): len(text)}, 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        where[int(number)] = at = at + len(before)

    for turn in turns:
        if turn - 1 not in where or turn + 1 not in where:
            role = messages[turn + 1 if turn - 1 in where else turn - 1]["role"]
            raise Unusable("the chat template leaves out one of its messages", f"role {role}")
        served = template.render(marked[:turn], tools, prompt=True).rpartition(f"{stem}{turn - 1}X")[2]
        shared = shared_start(served, text[where[turn - 1] : where[turn + 1]])
        if len(served) - len(shared) > len(template.generation_prompt):
            raise Unusable(_NOT_FOUND)
        yield where[turn - 1] + len(shared), where[turn + 1]


def _answer(
    template: Template, text: str, start: int, limit: int, given: dict, shown: dict, notes: list[str]
) -> tuple[int, int]:
    """The turn's span within text[start:limit], which runs on into the header of the next message."""
    reasoning, content = (part.strip() for part in split_reasoning(given))
    calls = [call["function"]["name"] for call in given.get("tool_calls", [])]
    if shown["content"] != given["content"] or "</think>" not in given["content"]:
        start = _after_empty_reasoning(text, start, limit)

    # Step over the turn's own words first, since they may quote an end marker.
    words = text.rfind(content, start, limit) if content else limit
    thought = text.find(reasoning, start, words if words >= 0 else limit) if reasoning else -1
    at = start if thought < 0 else thought + len(reasoning)
    if reasoning and thought < 0:
        notes.append("reasoning that the chat template, or its thinking mode, leaves out")
    if content and words >= 0:
        closed = [found for end in template.ends if (found := text.find(content + end, at, limit)) >= 0]
        at = min(closed, default=text.find(content, at, limit)) + len(content)
    elif content and calls:
        notes.append("text beside a tool call that the chat template leaves out")
    elif content:
        raise Unusable("the chat template changes or leaves out the text of an answer")

    if given.get("finish_reason") == "length" and not calls:
        notes.append("an answer that was cut off: no loss on its end-of-turn token")
        return start, at
    if not calls:
        return start, _after_first(template.ends, text, at, limit) or at  # GLM closes a turn by opening the next.
    stops = [found + len(end) for end in template.call_ends if (found := text.rfind(end, at, limit)) >= 0]
    stop = max(stops, default=limit if limit == len(text) else at)
    said = f"{reasoning if thought >= 0 else ''} {content if words >= 0 else ''}"
    if any(text.count(name, start, stop) - said.count(name) < calls.count(name) for name in calls):
        raise Unusable(NO_CALLS)  # gpt-oss, for one, shows only the first of several.
    return start, stop


def _after_empty_reasoning(text: str, start: int, limit: int | None = None) -> int:
    """A block that the template adds to an answer without reasoning is not the target's writing."""
    return _EMPTY_REASONING.match(text, start, limit or len(text)).end()  # type: ignore[union-attr]


def _after_first(markers: tuple[str, ...], text: str, start: int, limit: int) -> int | None:
    return min((at + len(marker) for marker in markers if (at := text.find(marker, start, limit)) >= 0), default=None)
