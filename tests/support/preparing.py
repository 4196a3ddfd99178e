"""Preparing a few rows in this process, and reading the result back as text."""

import tempfile
from pathlib import Path

import numpy as np
from chat_templates import tokenizer_of
from tiny import write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.config.data_keys import DataSettings
from dflash_ddp.data.cache import prepare_corpus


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
    """For each conversation, the text of each run of tokens with loss."""
    edges = [(ids, np.flatnonzero(np.diff(mask, prepend=False, append=False))) for ids, mask in corpus.kept()]
    return [[tokenizer_of(family).decode(ids[a:b]) for a, b in at.reshape(-1, 2)] for ids, at in edges]


def reported(corpus, kind):
    return "\n".join(corpus.manifest["report"][kind])
