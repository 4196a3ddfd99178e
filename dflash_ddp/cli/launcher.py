"""torchrun, with what a long job needs of it: time to save, patience with a late head node, and no traceback."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from dflash_ddp.distributed.signals import stop_signals

WAIT_S = float(os.environ.get("WAIT_S", 1800))


class Stopping:
    """torchrun kills its ranks 30 s after it has heard a signal. So it hears of one only when they have ended."""

    def __init__(self) -> None:
        self.exit_code = 0
        for number in stop_signals():
            signal.signal(number, self._heard)

    def _heard(self, number: int, _: Any) -> None:
        if self.exit_code:
            if number == signal.SIGINT:
                print("The job is saving. Ctrl-\\ ends it at once, at the checkpoint before.", flush=True)
            return
        self.exit_code, ranks, codes = 128 + number, psutil.Process().children(), []
        for rank in ranks:
            with suppress(psutil.Error):
                rank.send_signal(number)
        for rank in ranks:
            with suppress(ChildProcessError):  # It is left for torchrun to collect.
                ended: Any = os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
                codes.append(ended.si_status + 128 * (ended.si_code != os.CLD_EXITED))
        self.exit_code = max(codes, default=0) or self.exit_code
        from torch.distributed.elastic.multiprocessing.api import SignalException

        raise SignalException("Stopped", signal.Signals(number))


def meet_head(host: str, port: int) -> tuple[Any, str]:
    """The rendezvous's store, if this is the head; and the address at which the other nodes reach this one.

    torchrun works out both from the machine's name, and fails where that resolves to its loopback.
    """
    from torch.distributed import TCPStore

    deadline, said = time.monotonic() + WAIT_S, False
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), timeout=5) as link:
            return None, link.getsockname()[0]
        with suppress(OSError, RuntimeError):
            family, *_, address = socket.getaddrinfo(host, 0)[0]
            with socket.socket(family) as trial:
                trial.bind(address)  # Only an address of this machine can be bound.
            return TCPStore(host, port, is_master=True, multi_tenant=True), host
        if not said:
            print(f"Waiting up to WAIT_S={WAIT_S:g} s for the head node, {host}:{port}.", flush=True)
        said = True
        time.sleep(1)
    sys.exit(f"Error: nothing answered at HEAD={host}:{port} in {WAIT_S:g} s. Check that node, its name and firewall.")


def notice_cuts() -> None:
    """torchrun gives up on the head after a minute, but then waits for it to confirm that. It connects as it goes."""
    from dflash_ddp.distributed.store import break_when_cut

    while True:
        break_when_cut(60)
        time.sleep(5)


def main() -> None:
    print("Starting torchrun.", flush=True)
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
    from torch.distributed.run import get_args_parser, run

    from dflash_ddp.distributed.store import stay_on_loopback

    arguments, stopping = get_args_parser().parse_args(), Stopping()
    arguments.signals_to_handle = "SIGQUIT"
    try:
        if arguments.standalone:
            _store = stay_on_loopback(arguments)
        elif arguments.rdzv_backend == "c10d":
            _store, address = meet_head(*parse_rendezvous_endpoint(arguments.rdzv_endpoint, 29400))
            arguments.local_addr = arguments.local_addr or address
            arguments.rdzv_conf = ",".join(filter(None, [f"join_timeout={WAIT_S:.0f}", arguments.rdzv_conf]))
            threading.Thread(target=notice_cuts, daemon=True).start()
        run(arguments)
    except SignalException as stop:
        sys.exit(stopping.exit_code or 128 + stop.sigval)
    except ChildFailedError as failed:
        codes = ", ".join(f"rank {rank} with {each.exitcode}" for rank, each in sorted(failed.failures.items()))
        sys.exit(f"torchrun: the job has ended, {codes}.")
    except RendezvousError as error:
        sys.exit(f"torchrun: the nodes did not meet, or lost touch ({type(error).__name__}). See the others' logs.")


if __name__ == "__main__":
    main()
