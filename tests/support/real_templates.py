"""The chat templates of real models, which TRL ships, on a tokenizer of single bytes and of their markers."""

import re
from importlib.metadata import files

from tiny import make_tokenizer

# These want a message's text in parts, as for images, or else drop it.
ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
ALL_TEMPLATES = {
    file.stem: file.read_text(encoding="utf-8")
    for file in files("trl")
    if file.suffix == ".jinja" and "_training" not in file.stem
}
TEMPLATES = {name: source for name, source in ALL_TEMPLATES.items() if name not in ONLY_PARTS}
_BARS = "|\N{FULLWIDTH VERTICAL LINE}"
_MARKERS = (
    rf"<[{_BARS}][\w▁\"]+[{_BARS}]?>",
    r"<\w+\|>",
    r"<\w+_of_\w+>",
    r"</?(?:think|tool_\w+)>",
    r"\[/?[A-Z_]{4,}]",
)


def tokenizer_for(*names):
    """Return a tokenizer with the first name's template, and the markers of all the templates."""
    markers = re.findall("|".join(_MARKERS), "".join(TEMPLATES[name] for name in names))
    tokenizer = make_tokenizer(TEMPLATES[names[0]], list(dict.fromkeys(["<s>", "</s>", "<|im_end|>", *markers])))
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    return tokenizer


def tool(name):
    parameters = {"type": "object", "properties": {"day": {"type": "string", "description": "A day."}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "When.", "parameters": parameters}}


def agent_trace(rounds, steps, thinks):
    """Each round has a question, `steps` calls with their results, and an answer. Every text is unique."""
    messages = [{"role": "system", "content": "Rules: be brief."}]
    for number in range(rounds * (steps + 1)):
        thought = {"reasoning_content": f"Thought {number}."} if thinks else {}
        if number % (steps + 1) == 0:
            messages.append({"role": "user", "content": f"Question {number}?"})
        if number % (steps + 1) == steps:
            messages.append({"role": "assistant", "content": f"Answer {number}.", **thought})
            continue
        identity, function = f"call{number:05}", {"name": "tide", "arguments": {"day": f"Day {number}."}}
        calls = [{"id": identity, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls, **thought})
        messages.append({"role": "tool", "content": f"Result {number}.", "tool_call_id": identity})
    return {"messages": messages} | ({"tools": [tool("tide")]} if steps else {})
