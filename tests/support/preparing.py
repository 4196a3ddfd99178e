"""Preparing a few rows in this process, and reading the result back as text."""

import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from chat_templates import tokenizer_of
from tiny import write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.conversation import Record
from dflash_ddp.data.encoding import Encoder
from dflash_ddp.data.preparation import prepare_corpus


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def settings_for(folder, path, **data):
    """Repeats are kept, so that one file can hold the same conversation in several forms."""
    data = {"holdout": 0, "deduplicate": False} | data
    path = [str(one) for one in path] if isinstance(path, list) else str(path)
    return Settings(output_dir=str(folder), data=DataSettings(path=path, **data))


def prepare(folder, path, family="plain", **data):
    return prepare_corpus(settings_for(folder, path, **data), tokenizer_of(family))


def prepare_rows(folder, rows, family="plain", **data):
    return prepare(folder, write_jsonl(Path(tempfile.mkdtemp(dir=folder), "rows.jsonl"), rows), family, **data)


def listed(corpus):
    return [(ids.tolist(), mask.tolist()) for ids, mask in corpus.kept()]


def texts(corpus, family="plain"):
    return [tokenizer_of(family).decode(ids) for ids, _ in corpus.kept()]


def trained(corpus, family="plain"):
    """Return the text of each run of tokens with loss, for each sequence."""
    edges = [(ids, np.flatnonzero(np.diff(mask, prepend=False, append=False))) for ids, mask in corpus.kept()]
    return [[tokenizer_of(family).decode(ids[a:b]) for a, b in at.reshape(-1, 2)] for ids, at in edges]


def reported(corpus, kind):
    return "\n".join(corpus.manifest["report"][kind])


def sequences_of(tokenizer, rows, **data):
    """Encode rows without a file. Return the ids and the mask of each sequence, and what was skipped."""
    settings = Settings(data=DataSettings(**{"max_length": 10**6} | data))
    batch = Encoder(tokenizer, settings).encode([Record(row, "here", 1) for row in rows])
    ids, stops = np.frombuffer(batch.token_ids, "<u4").tolist(), np.cumsum([0, *(each[0] for each in batch.sequences)])
    return [(ids[a:b], list(batch.loss_mask[a:b])) for a, b in pairwise(stops)], "\n".join(batch.skipped.lines())


def answers_in(sequences):
    """Return the ids before each run of tokens with loss, and the ids of that run."""
    runs = [(ids, np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2)) for ids, mask in sequences]
    return [(ids[:start], ids[start:stop]) for ids, edges in runs for start, stop in edges]
