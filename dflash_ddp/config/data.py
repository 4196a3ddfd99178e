"""The `data` and `prepare` keys."""

from dataclasses import dataclass
from typing import Any

from dflash_ddp.config.keys import key
from dflash_ddp.errors import UserError


@dataclass
class DataSettings:
    path: Any = key(None, "File, folder, glob, hub name, or a list of them. Unset: the embedded conversations.")
    max_length: int = key(3072, "Longest conversation in tokens; longer ones are cut.", least=2, fixed=True)
    row_tokens: int = key(12288, "Tokens in a packed row.", least=2, fixed=True)
    holdout: int = key(128, "Conversations kept out of training, for evaluation.", least=0, fixed=True)
    thinking: bool | None = key(None, "The chat template's thinking mode. Unset: the template's own.", fixed=True)
    template_kwargs: dict[str, Any] = key({}, "Further variables for the chat template.", fixed=True)
    cache_dir: str | None = key(None, "Where the prepared corpus is kept. Unset: output_dir/corpus.")

    def check(self) -> None:
        if self.max_length > self.row_tokens:
            raise UserError(
                f"data.max_length={self.max_length} does not fit in data.row_tokens={self.row_tokens}; "
                "raise the second or lower the first."
            )


@dataclass
class PrepareSettings:
    show: int = key(0, "Print this many conversations with the trained span marked.", least=0)
    out: str | None = key(None, "Write input_ids and loss_mask of each kept conversation to this JSON Lines file.")
