"""A stand-in for the `vllm` command: it echoes, and has a worker that would outlive it.

Each start writes its arguments and environment to a file in MOCK_FOLDER. A question that is the name of a file there
is not answered, and the file is renamed "held" and the question. And "poison" kills the server, while
"unparsable" gets an internal error.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

from regenerating import _Handler, asked, echo

FOLDER = Path(os.environ["MOCK_FOLDER"])


def script(body):
    if asked(body) == "poison":
        print("RuntimeError: poisoned", flush=True)
        os._exit(1)
    if asked(body) == "unparsable":
        return 500, {"error": "the parser failed"}
    if (FOLDER / asked(body)).exists():
        (FOLDER / asked(body)).rename(FOLDER / f"held {asked(body)}")
        threading.Event().wait()
    return echo(body)


worker = subprocess.Popen(["sleep", "3600"])
started = {"pids": [os.getpid(), worker.pid], "arguments": sys.argv[1:], "environment": dict(os.environ)}
(FOLDER / f"{os.getpid()}.partial").write_text(json.dumps(started))
(FOLDER / f"{os.getpid()}.partial").rename(FOLDER / f"{os.getpid()}.json")
if "--mistake" in sys.argv:
    sys.exit("vllm: error: unrecognized arguments: --mistake")
if "--hang" in sys.argv:
    threading.Event().wait()
ThreadingUnixStreamServer.request_queue_size = 128
server = ThreadingUnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], _Handler)
server.script, server.bodies, server.keys = script, [], set()
server.serve_forever()
