"""An OpenAI-compatible server's address and key.

An address is an HTTP one, or a Unix socket's, as in unix:/folder/name.sock. httpx wants a host in every URL, so an
endpoint on that socket is spelt unix://localhost/folder/name.sock/v1/completions.
"""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from dflash_ddp.core.errors import UserError

KEY_VARIABLE = "OPENAI_API_KEY"
_ON_SOCKET = re.compile(r"(?P<socket>/.*\.sock)(?P<route>/.*|)")


def socket_address(path: Path) -> str:
    """The root of a server that listens at `path`, which is absolute and ends in .sock."""
    return f"unix://localhost{quote(str(path))}"


def client_options(*urls: str) -> dict[str, Any]:
    """What an httpx.Client or AsyncClient needs to reach these roots or endpoints. Each client needs its own."""
    on_sockets = [url.startswith("unix:") for url in urls]
    return {"mounts": {"unix://": _SocketTransport()}, "trust_env": not all(on_sockets)}


class _SocketTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """A connection for each request: that costs little on a socket, and leaves nothing to close or to go stale."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        options, plain = _as_http(request)
        return httpx.HTTPTransport(**options).handle_request(plain)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        options, plain = _as_http(request)
        return await httpx.AsyncHTTPTransport(**options).handle_async_request(plain)


def _as_http(request: httpx.Request) -> tuple[dict[str, Any], httpx.Request]:
    """The options of a transport to the request's socket, and the request as the server there is to see it."""
    parts = _ON_SOCKET.fullmatch(request.url.path)
    assert parts
    url = request.url.copy_with(scheme="http", path=parts["route"] or "/")
    plain = httpx.Request(
        request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
    )
    # There is no TLS here, and loading the certificates would take longer than the request.
    return {"uds": parts["socket"], "verify": False, "limits": httpx.Limits(max_keepalive_connections=0)}, plain


def key_header() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header; set it again.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def quoted(text: str, key: str | None = None) -> str:
    """A server's words, short and on one line. Some repeat the key that they were sent."""
    if key := os.environ.get(KEY_VARIABLE, "").strip() if key is None else key:
        for spelling in (key, json.dumps(key)[1:-1], key.replace("/", "\\/")):
            text = text.replace(spelling, f"<{KEY_VARIABLE}>")
    return " ".join(text.split())[:400]


def chat_endpoint(given: object, name: str) -> str:
    return _endpoint(given, name, "/chat/completions")


def completions_endpoint(given: object, name: str) -> str:
    return _endpoint(given, name, "/completions")


def _endpoint(given: object, name: str, path: str) -> str:
    """From a server's root, its /v1, or the endpoint itself. A bad one may hold a secret."""
    try:
        url = httpx.URL(str(given))
    except httpx.InvalidURL:
        url = httpx.URL()
    on_socket = url.scheme == "unix" and url.host in ("", "localhost") and _ON_SOCKET.fullmatch(url.path)
    if not on_socket and (url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535):
        raise UserError(f"{name} must be an address like http://localhost:8000/v1 or unix:/folder/name.sock.")
    if url.userinfo or url.query:
        raise UserError(f"{name} may hold no password and no query; put the key in {KEY_VARIABLE}.")
    if on_socket:
        base = on_socket["route"].rstrip("/").removesuffix(path) or "/v1"
        return socket_address(Path(on_socket["socket"])) + base + path
    base = url.path.rstrip("/").removesuffix(path) or "/v1"
    return str(url.copy_with(path=base + path))
