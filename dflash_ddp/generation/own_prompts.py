"""The files of the prompts that a target has written for itself.

They come in instalments, each of which is an atomic file in a folder beside the answers. So the work resumes, and runs
that share their answers share their prompts. Once there are enough, they are copied into the run's prompts.jsonl.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import atomic_file, read_json, write_json
from dflash_ddp.data.conversation import text_hash
from dflash_ddp.generation.user_turns import Prompt

FORMAT_VERSION = 1


@dataclass
class Standing:
    """How far the work has come. Each instalment records it."""

    attempts: int = 0
    wanted: int = 0
    budget: float | None = None  # the train.gpu_hours that chose `wanted`, if any did
    gpu_hours: float = 0.0  # spent so far, over all starts


class Instalments:
    """The prompts so far. No two of them begin with the same turn, apart from case and punctuation."""

    def __init__(self, answers: Path) -> None:
        self.folder = answers.with_name(f"{answers.name}.prompts")
        self.standing = Standing()
        self._files = 0
        self._first_turns: set[int] = set()
        for standing, prompts in self._read():
            self.standing = standing
            self._files += 1
            self._first_turns.update(map(_key, prompts))

    def __len__(self) -> int:
        return len(self._first_turns)

    def add(self, attempts: Sequence[Prompt | None], gpu_hours: float) -> None:
        """Keeps the results of the next attempts, without those that are broken or are repeats."""
        prompts = []
        for prompt in filter(None, attempts):
            if _key(prompt) not in self._first_turns:
                self._first_turns.add(_key(prompt))
                prompts.append(prompt)
        self.standing.attempts += len(attempts)
        self.standing.gpu_hours = gpu_hours
        contents = {"format_version": FORMAT_VERSION, "standing": asdict(self.standing), "prompts": prompts}
        write_json(self._file(self._files), contents, indent=None)
        self._files += 1

    def copy_to(self, path: Path) -> None:
        """Writes as many prompts as are wanted, one on each line."""
        prompts = (prompt for _, instalment in self._read() for prompt in instalment)
        with atomic_file(path) as file:
            for prompt in islice(prompts, self.standing.wanted):
                print(json.dumps(prompt, ensure_ascii=False), file=file)

    def _file(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def _read(self) -> Iterator[tuple[Standing, list[Prompt]]]:
        for file in map(self._file, count()):
            contents = read_json(file)
            if not contents:
                return
            try:
                if contents["format_version"] > FORMAT_VERSION:
                    raise UserError(f"{file} was written by a newer dflash_ddp; upgrade to open it.")
                yield Standing(**contents["standing"]), contents["prompts"]
            except (KeyError, TypeError) as error:
                raise Damaged(f"{file} does not hold prompts that the target wrote; move it elsewhere.") from error


def _key(prompt: Prompt) -> int:
    return text_hash(" ".join(re.findall(r"\w+", prompt["messages"][0]["content"].casefold())))
