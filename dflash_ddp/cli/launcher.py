"""torchrun, without the traceback that it prints after a signal, which would bury the job's own last words."""

import sys

if __name__ == "__main__":
    print("Starting torchrun.", flush=True)
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.run import get_args_parser, run

    try:
        run(get_args_parser().parse_args())
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
