"""torchrun's key-value store, through which ranks meet and pass small messages without a collective."""

import os
import socket
import time
import uuid
from argparse import Namespace
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from dflash_ddp.core.errors import Outage
from dflash_ddp.distributed.topology import Launch

# Waits that the watchdog guards need no deadline of their own; this is only a backstop.
BACKSTOP = timedelta(days=2)


def connect(launch: Launch, timeout: timedelta = BACKSTOP) -> dist.Store:
    if launch.world == 1:
        store: dist.Store = dist.HashStore()
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return store


def stay_on_loopback(torchrun: Namespace) -> dist.TCPStore:
    """For a job on one node: a store that no other machine can reach, and torchrun's arguments changed to use it.

    Prompts pass through the store, and neither it nor gloo nor NCCL asks who is calling. Whatever address torch is
    given, its own stores listen on every interface, so it gets a bound socket.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    torchrun.standalone = False
    torchrun.rdzv_backend = "static"  # It shares the store that this process already has on that port.
    torchrun.rdzv_endpoint = f"{host}:{port}"
    torchrun.rdzv_id = uuid.uuid4().hex
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    return store


def break_when_cut(silence_s: float) -> None:
    """Make the connections that this process has fail once their other machine has been silent for so long.

    torch's store has no such option, and waits on a cut link until TCP gives up, a quarter of an hour or more.
    """
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_ESTABLISHED:
            with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as link:  # It may just have closed.
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(silence_s, 1e6) * 1000))


def first_to_say(launch: Launch, message: str) -> bool:
    """True on exactly one of the ranks that have this message."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return connect(launch, timedelta(seconds=30)).add(f"said/{attempt}/{message[:1000]}", 1) == 1


def agree_on_attempt(store: dist.Store, launch: Launch, timeout_s: float) -> str:
    """A name for this attempt, the same on all ranks, to put before every key.

    The store outlives a restart, and torchrun's restart count differs between nodes. So each rank calls with a
    fresh name, and rank 0 answers callers until all have confirmed; a dead attempt's callers never confirm.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout_s
    store.set(f"caller/{launch.rank}", name)
    missing = list(range(1, launch.world)) if launch.rank == 0 else [0]
    while missing:
        if time.monotonic() > deadline:
            raise Outage(f"Rank {missing[0]} did not start within {timeout_s:.0f} s of the others; see its log.")
        if launch.rank == 0:
            for rank in missing:
                if store.check([f"caller/{rank}"]):
                    store.set(f"answer/{store.get(f'caller/{rank}').decode()}", name)
            missing = [rank for rank in missing if not store.check([f"{name}/confirmed/{rank}"])]
        elif store.check([f"answer/{name}"]):
            name, missing = store.get(f"answer/{name}").decode(), []
            store.set(f"{name}/confirmed/{launch.rank}", "")
        time.sleep(0.05)
    return name
