"""torchrun, without the traceback with which it follows a signal or a failed rank. That buries our last words."""

import sys

if __name__ == "__main__":
    print("Starting torchrun.", flush=True)
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import get_args_parser, run

    try:
        run(get_args_parser().parse_args())
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failed:
        codes = ", ".join(f"rank {rank} with {each.exitcode}" for rank, each in sorted(failed.failures.items()))
        sys.exit(f"torchrun: the job has ended, {codes}.")
