"""Building a corpus, or finding the one that was built before."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.data.corpus import ARRAYS, FORMAT_VERSION, MANIFEST, Corpus
from dflash_ddp.data.sources import data_path, read_conversations
from dflash_ddp.data.template import prompt_ids
from dflash_ddp.files import whole_folder


def prepare_corpus(settings: Settings, tokenizer: Any) -> Corpus:
    data = settings.data
    kept = []
    for chat in read_conversations(data_path(settings), data):
        prompt = prompt_ids(tokenizer, chat.messages[:-1], chat.tools, data)
        ids = tokenizer.apply_chat_template(chat.messages, return_dict=False)[: data.max_length]
        kept.append((ids, np.arange(len(ids)) >= len(prompt), prompt))
    held = min(data.holdout, len(kept) // 5)
    row_starts, room = [], 0
    for place, (ids, _, _) in enumerate(kept[held:]):
        if len(ids) > room:
            row_starts.append(place)
            room = data.row_tokens
        room -= len(ids)
    token_ids = np.concatenate([ids for ids, _, _ in kept])
    arrays: dict[str, Any] = {
        "token_ids": token_ids,
        "loss_mask": np.concatenate([mask for _, mask, _ in kept]),
        "starts": np.cumsum([0, *(len(ids) for ids, _, _ in kept)]),
        "packed": np.arange(held, len(kept)),
        "row_starts": [*row_starts, len(kept) - held],
        "used_ids": np.unique(token_ids),
    }
    fingerprint = hashlib.sha256(token_ids.tobytes() + repr((row_starts, data.row_tokens)).encode()).hexdigest()[:16]
    folder = Path(data.cache_dir or settings.run_dir / "corpus") / fingerprint
    if not folder.exists():
        with whole_folder(folder) as scratch:
            for name, dtype in ARRAYS.items():
                np.asarray(arrays[name], dtype).tofile(scratch / f"{name}.bin")
            (scratch / "held_out.json").write_text(json.dumps([prompt for _, _, prompt in kept[:held]]))
            manifest = {
                "format_version": FORMAT_VERSION,
                "fingerprint": fingerprint,
                "tokens": sum(len(ids) for ids, _, _ in kept[held:]),
                "row_tokens": data.row_tokens,
                "lengths": {name: len(array) for name, array in arrays.items()},
            }
            (scratch / MANIFEST).write_text(json.dumps(manifest))
    return Corpus(folder)
