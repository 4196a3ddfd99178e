"""torchrun's key-value store, through which ranks meet and pass messages without a collective."""

import json
import os
import socket
import time
import uuid
from argparse import Namespace
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from dflash_ddp.core.errors import Outage
from dflash_ddp.distributed.topology import Launch

# Waits that the watchdog guards need no deadline of their own, but torch wants one. `wait_for` outlasts it.
BACKSTOP = timedelta(days=2)
PIECE = 4 * 2**20  # The bytes in one piece of a message. The store drops a connection that sends over 8 MiB at once.


def connect(launch: Launch, timeout: timedelta = BACKSTOP) -> dist.Store:
    if launch.world == 1:
        store: dist.Store = dist.HashStore()
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return store


def wait_for(store: dist.Store, key: str) -> bytes:
    """Return a key's value, however long it takes to come. A lost connection raises another error than a timeout."""
    while True:
        with suppress(dist.DistStoreError):
            return store.get(key)


def stay_on_loopback(torchrun: Namespace) -> dist.TCPStore:
    """Start a store that no other machine can reach, for a job on one node, and change torchrun's arguments to use it.

    Prompts pass through the store, and neither the store nor gloo nor NCCL authenticates a caller. torch's own stores
    listen on every interface whatever address they are given, so this one gets a socket that is already bound.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    torchrun.standalone = False
    torchrun.rdzv_backend = "static"  # This backend shares the store that the process already has on that port.
    torchrun.rdzv_endpoint = f"{host}:{port}"
    torchrun.rdzv_id = uuid.uuid4().hex
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    return store


def break_when_cut(silence_s: float) -> None:
    """Make this process's open TCP connections fail once the other machine has been silent for `silence_s`.

    torch's store has no such option. It waits on a cut link until TCP gives up, which takes 15 minutes or more.
    """
    timeout_ms = int(min(silence_s, 1e6) * 1000)
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status != psutil.CONN_ESTABLISHED:
            continue
        # The connection may just have closed.
        with suppress(OSError), socket.fromfd(connection.fd, connection.family, connection.type) as link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


def first_to_say(launch: Launch, message: str) -> bool:
    """Return True on exactly one of the ranks that call this with the same message."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = connect(launch, timedelta(seconds=30))
    return store.add(f"said/{attempt}/{message[:1000]}", 1) == 1


def agree_on_attempt(store: dist.Store, launch: Launch, timeout_s: float) -> str:
    """Return a name for this attempt at the job, the same on all ranks, to put before every key.

    The store outlives a restart, and torchrun's restart count differs between nodes. So each rank calls with a fresh
    name, and rank 0 answers the callers with its own until all have confirmed. A dead attempt's callers never confirm.
    """
    name = uuid.uuid4().hex
    deadline = time.monotonic() + timeout_s
    store.set(f"caller/{launch.rank}", name)
    missing = list(range(1, launch.world)) if launch.rank == 0 else [0]
    while missing:
        if time.monotonic() > deadline:
            raise Outage(f"Rank {missing[0]} did not start within {timeout_s:.0f} s of the others; see its log.")
        if launch.rank == 0:
            for rank in missing:
                if store.check([f"caller/{rank}"]):
                    caller = store.get(f"caller/{rank}").decode()
                    store.set(f"answer/{caller}", name)
            missing = [rank for rank in missing if not store.check([f"{name}/confirmed/{rank}"])]
        elif store.check([f"answer/{name}"]):
            name = store.get(f"answer/{name}").decode()
            store.set(f"{name}/confirmed/{launch.rank}", "")
            missing = []
        time.sleep(0.05)
    return name


class Mailbox:
    """Carries numbered messages of any size from one rank to another. A message is deleted when it is taken."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store = dist.PrefixStore(name, store)

    def put(self, number: int, value: Any) -> None:
        text = json.dumps(value)
        starts = range(0, len(text), PIECE)
        # Piece 0 is written last, so that its presence means that the whole message is there.
        for index, start in reversed(list(enumerate(starts))):
            self._store.set(f"{number}/{index}", f"{len(starts)} {text[start : start + PIECE]}")

    def has(self, number: int) -> bool:
        return self._store.check([f"{number}/0"])

    def take(self, number: int) -> Any:
        """Wait for a message, and return it."""
        count, first = self._take_piece(number, 0)
        pieces = [first]
        for index in range(1, count):
            _, piece = self._take_piece(number, index)
            pieces.append(piece)
        return json.loads(b"".join(pieces))

    def _take_piece(self, number: int, index: int) -> tuple[int, bytes]:
        """Return the number of pieces in the message, and the text of this piece."""
        key = f"{number}/{index}"
        count, _, text = wait_for(self._store, key).partition(b" ")
        self._store.delete_key(key)
        return int(count), text
