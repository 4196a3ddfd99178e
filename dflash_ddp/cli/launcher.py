"""The torchrun that the scripts in launch/ start, with what a long job needs beyond the plain one.

It gives the ranks time to save when it is stopped, waits for a head node that starts late, and ends without a
traceback of its own.
"""

import os
import signal
import socket
import sys
import threading
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

import psutil

from dflash_ddp.distributed.stop_requests import stop_signals

WAIT_S = float(os.environ.get("WAIT_S", 1800))  # A node waits this long for the other nodes.
_DEFAULT_PORT = 29400  # This is torchrun's default for the rendezvous.


def main() -> None:
    print("Starting torchrun.", flush=True)
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.run import get_args_parser, run

    arguments = get_args_parser().parse_args()
    relay = _StopSignalRelay()
    arguments.signals_to_handle = "SIGQUIT"  # The relay handles the other signals.
    try:
        _store = _prepare_rendezvous(arguments)  # The store's server lives only as long as this reference.
        run(arguments)
    except SignalException as stop:
        sys.exit(relay.exit_code or 128 + stop.sigval)
    except ChildFailedError as error:
        codes = ", ".join(f"rank {rank} with {failure.exitcode}" for rank, failure in sorted(error.failures.items()))
        sys.exit(f"torchrun: the job has ended, {codes}.")
    except RendezvousError as error:
        sys.exit(
            f"torchrun: the nodes did not meet, or lost touch ({type(error).__name__}). See the other nodes' logs."
        )


class _StopSignalRelay:
    """Passes a stop signal on to the ranks, and tells torchrun of it only once they have saved and ended.

    torchrun kills its ranks 30 s after it has received a signal, and a large checkpoint takes longer than that. Its
    --shutdown-timeout can replace this class once the oldest supported torch has that flag; 2.11 does not.
    """

    def __init__(self) -> None:
        self.exit_code = 0  # It stays 0 until a signal arrives.
        for number in stop_signals():
            signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: Any) -> None:
        from torch.distributed.elastic.multiprocessing.api import SignalException

        if self.exit_code:
            if number == signal.SIGINT:
                print("The job is saving. Ctrl-\\ ends it at once, and keeps the previous checkpoint.", flush=True)
            return
        self.exit_code = 128 + number
        ranks = psutil.Process().children()
        for rank in ranks:
            with suppress(psutil.Error):
                rank.send_signal(number)
        codes = [_wait_for_exit(rank.pid) for rank in ranks]
        self.exit_code = max(codes, default=0) or self.exit_code
        raise SignalException("Stopped", signal.Signals(number))


def _wait_for_exit(pid: int) -> int:
    """Return a rank's exit code as a shell would report it. The process is left for torchrun to collect."""
    try:
        ended: Any = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    except ChildProcessError:  # torchrun has collected it already.
        return 0
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status


def _prepare_rendezvous(arguments: Namespace) -> Any:
    """Complete torchrun's arguments for the rendezvous, and return the rendezvous's store if this node hosts it."""
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    from dflash_ddp.distributed.store import stay_on_loopback

    if arguments.standalone:
        return stay_on_loopback(arguments)
    if arguments.rdzv_backend != "c10d":
        return None
    store, address = _meet_head(*parse_rendezvous_endpoint(arguments.rdzv_endpoint, _DEFAULT_PORT))
    arguments.local_addr = arguments.local_addr or address
    arguments.rdzv_conf = ",".join(filter(None, [f"join_timeout={WAIT_S:.0f}", arguments.rdzv_conf]))
    threading.Thread(target=_detect_cut_connections, daemon=True).start()
    return store


def _meet_head(host: str, port: int) -> tuple[Any, str]:
    """Wait until the head node answers, or become the head node if `host` is this machine.

    Return the rendezvous's store, which only the head node has, and the address at which other nodes reach this one.
    torchrun would work out both from the machine's name, and fails where that name resolves to the loopback address.
    """
    from torch.distributed import TCPStore

    deadline = time.monotonic() + WAIT_S
    announced = False
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), timeout=5) as connection:
            return None, connection.getsockname()[0]
        with suppress(OSError, RuntimeError):
            family, *_, address = socket.getaddrinfo(host, 0)[0]
            with socket.socket(family) as trial:
                trial.bind(address)  # This succeeds only for an address of this machine.
            return TCPStore(host, port, is_master=True, multi_tenant=True), host
        if not announced:
            print(f"Waiting up to WAIT_S={WAIT_S:g} s for the head node, {host}:{port}.", flush=True)
            announced = True
        time.sleep(1)
    sys.exit(f"Error: nothing answered at HEAD={host}:{port} in {WAIT_S:g} s. Check that node, its name and firewall.")


def _detect_cut_connections() -> None:
    """Make torchrun's connections fail when the head node is cut off.

    torchrun gives up on a silent head node after a minute, but then waits for that node to confirm it. It opens new
    connections as it goes, so this has to be repeated.
    """
    from dflash_ddp.distributed.store import break_when_cut

    while True:
        break_when_cut(60)
        time.sleep(5)


if __name__ == "__main__":
    main()
