"""The tags around a turn's reasoning. Some templates never render it, though their targets write it."""

import re
from typing import NamedTuple


class Tags(NamedTuple):
    """Each with the line breaks that usually go with it."""

    opener: str
    closer: str

    def left_open_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener.strip())

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closer.strip())

    def cut_from(self, prompt: str) -> str:
        """The prompt without an open or empty block at its end."""
        for tag in (self.closer.strip(), self.opener.strip()):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt

    def empty_block(self, text: str) -> str:
        """The one that the text starts with, whole or only its end."""
        found = re.match(rf"\s*({re.escape(self.opener.strip())}\s*)?{re.escape(self.closer.strip())}\n*", text)
        return found[0] if found else ""

    def around(self, reasoning: str, prompt: str) -> str:
        """The block as it goes on from the prompt. One that ends in a bare tag is of a target that breaks no lines."""
        if prompt.endswith(self.opener.strip()):
            return reasoning + self.closer.strip()
        return ("" if self.left_open_by(prompt) else self.opener) + reasoning + self.closer

    def split(self, content: str) -> tuple[str, str] | None:
        """Reasoning and answer, of a text that holds both tags, or only one."""
        opener = self.opener.strip()
        before, closed, after = content.partition(self.closer.strip())
        if before.lstrip().startswith(opener) or (closed and opener not in before):
            return before.lstrip().removeprefix(opener).strip("\n"), after.lstrip("\n")
        return None


THINK = Tags("<think>\n", "\n</think>\n\n")
CHANNEL = Tags("<|channel>thought\n", "\n<channel|>")
