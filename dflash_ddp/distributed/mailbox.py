"""Messages of any size from one rank to another, through the store. Each is taken once, and then gone."""

import json
from typing import Any

import torch.distributed as dist

PIECE = 4 * 2**20  # The store drops a connection that sends over 8 MiB at once.


class Mailbox:
    def __init__(self, store: dist.Store, name: str) -> None:
        self._store = dist.PrefixStore(name, store)

    def put(self, number: int, value: Any) -> None:
        text = json.dumps(value)
        starts = range(0, len(text), PIECE)
        for piece in reversed(range(len(starts))):  # The first comes last, so that it tells of a whole message.
            self._store.set(f"{number}/{piece}", f"{len(starts)} {text[starts[piece] : starts[piece] + PIECE]}")

    def has(self, number: int) -> bool:
        return self._store.check([f"{number}/0"])

    def take(self, number: int) -> Any:
        """It waits for the message."""
        pieces, first = self._take(f"{number}/0")
        return json.loads(b"".join([first, *(self._take(f"{number}/{piece}")[1] for piece in range(1, pieces))]))

    def _take(self, key: str) -> tuple[int, bytes]:
        pieces, _, text = self._store.get(key).partition(b" ")
        self._store.delete_key(key)
        return int(pieces), text
