"""The command in this process, and a scripted chat server on loopback."""

import json
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from tiny import read_jsonl, write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def numbered_prompts(folder, count):
    return write_jsonl(folder / "prompts.jsonl", [{"prompt": f"q{number}"} for number in range(count)])


def numbered_chats(folder, count):
    chats = [{"messages": [user(f"q{number}"), assistant("theirs")]} for number in range(count)]
    return write_jsonl(folder / "chats.jsonl", chats)


def echoed(count):
    return [{"messages": [user(f"q{number}"), assistant(f"re: q{number}")]} for number in range(count)]


def answer_file(data, out, target="a-model", seed=0, thinking=None, holdout=0, revision=None, **keys):
    from dflash_ddp.generation.regeneration import regenerate  # Late, so that a mock server starts without torch.

    settings = Settings(device="cpu", seed=seed, regenerate=RegenerateSettings(out=str(out), **keys))
    settings.target.name, settings.data.path, settings.data.thinking = str(target), str(data), thinking
    settings.data.holdout, settings.target.revision = holdout, revision
    settings.output_dir = tempfile.mkdtemp(prefix="regenerate-")
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):  # The hub is not asked about made-up names.
        try:
            regenerate(settings)
        finally:
            shutil.rmtree(settings.output_dir)
    return words_in(out)


def words_in(answers):
    """Its lines without the generated ids."""
    return [{name: each for name, each in row.items() if name != "dflash_generated"} for row in read_jsonl(answers)]


def asked(body):
    return body["messages"][-1]["content"] if "messages" in body else str(body["prompt"])


def completion(content, finish="stop", **more):
    return 200, {"choices": [{"message": assistant(content, **more), "finish_reason": finish}]}


def echo(body):
    return completion(f"re: {asked(body)}")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        status, reply, *headers = self.server.script(body) if self.path == route else (404, {})
        with suppress(ConnectionError):  # The client may have given up.
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            for piece in reply if isinstance(reply, Iterator) else [reply]:
                self.wfile.write(piece if isinstance(piece, bytes) else json.dumps(piece).encode())

    def do_GET(self):
        """The server's `pages` give a function for each path."""
        page = ({"/v1/models": str} | getattr(self.server, "pages", {})).get(self.path)
        with suppress(ConnectionError):
            self.send_response(200 if page else 404)
            self.end_headers()
            self.wfile.write(page().encode() if page else b"")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(script=echo, port=0):
    """`script` maps a request's body to a status, a reply (or an iterator of its pieces) and any headers."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.script, server.bodies, server.keys = script, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def dead_url():
    """An address that refuses connections, held so that nobody else can listen there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
