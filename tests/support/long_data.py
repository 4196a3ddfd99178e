"""A short run in which rows of several conversations mix with conversations of several rows."""

from tiny import chat, write_jsonl

CHUNKED = (
    *("data.row_tokens=64", "data.max_length=300", "drafter.sliding_window=20", "train.loss=kl"),
    *("train.replay=2", "train.steps=10", "validation.every=4"),
)


def mixed_chats(path):
    lengths = [1, 2, 1, 3, 30, 2, 55, 1, 80] * 3
    return write_jsonl(path, [chat(f"{a}?", " ".join(map(str, range(a, a + n)))) for a, n in enumerate(lengths)])
