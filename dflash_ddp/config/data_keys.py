"""The `data` keys."""

from dataclasses import dataclass
from math import inf
from typing import Any

from dflash_ddp.config.keys import key
from dflash_ddp.core.errors import UserError

COLUMNS = ("messages", "prompt", "input", "answer", "system", "tools", "text")
NOT_VARIABLES = ("messages", "conversation", "tools", "tokenize", "add_generation_prompt", "continue_final_message")


@dataclass
class DataSettings:
    path: Any = key(None, "File, folder, glob, hub name, or a list of them. Unset: the embedded conversations.")
    subset: str | None = key(None, "The subset of a hub data set, or of a folder that has subsets.")
    split: str | None = key(None, "The split of a hub data set or a folder. Unset: train.")
    columns: Any = key(None, "Your columns' names, such as {prompt:q,answer:a}. Unset: the usual.")
    weights: list[float] | None = key(None, "Each data.path entry's share of the tokens with loss.", fixed=True)
    deduplicate: bool = key(True, "Train once on an answer that a source repeats, as logs do.", fixed=True)
    max_length: int = key(3072, "Longest sequence in tokens; longer ones are cut at the end.", least=2, fixed=True)
    split_limit: int = key(32, "A split conversation yields at most this many times max_length.", least=1, fixed=True)
    row_tokens: int = key(12288, "Tokens in a packed row, or in a chunk of a longer sequence.", least=2, fixed=True)
    holdout: int = key(128, "Conversations kept out of training, for evaluation.", least=0, fixed=True)
    thinking: bool | None = key(None, "The chat template's thinking mode. Unset: as the data needs.", fixed=True)
    template_kwargs: dict[str, Any] = key({}, "Further variables for the chat template.", fixed=True)
    cache_dir: str | None = key(None, "Where the prepared corpus is kept. Unset: output_dir/corpus.")
    workers: int | None = key(None, "Processes that prepare it. Unset: the cores, up to 8; 1 for small data.", least=1)

    @property
    def in_chunks(self) -> bool:
        """Whether a sequence may be longer than a row."""
        return self.max_length > self.row_tokens

    def check(self) -> None:
        columns = self.columns or {}
        if not isinstance(columns, dict) or not all(isinstance(name, str) for name in columns.values()):
            raise UserError(f"data.columns={columns} is not possible; write 'data.columns={{prompt:q,answer:a}}'.")
        if unknown := [name for name in columns if name not in COLUMNS]:
            raise UserError(f"data.columns cannot name {unknown[0]}; it takes {', '.join(COLUMNS)}.")
        if taken := set(self.template_kwargs) & set(NOT_VARIABLES):
            raise UserError(f"data.template_kwargs cannot set {min(taken)}, which comes from the data; remove it.")
        entries = len(self.path) if isinstance(self.path, list | tuple) else 1
        if self.weights is not None and (len(self.weights) != entries or not all(0 < w < inf for w in self.weights)):
            raise UserError(
                f"data.weights={self.weights} is not possible: it needs one number above 0 for each entry of "
                f"data.path, which has {entries}. data.weights=null gives none."
            )
