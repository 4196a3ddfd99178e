"""The address and the API key of an OpenAI-compatible server.

An address is an HTTP URL or a Unix socket, as in unix:/folder/name.sock. httpx wants a host in every URL, so an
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


def api_key() -> str:
    """Returns the key for the user's own servers, which is empty if none is set."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header; set it again.")
    return key


def key_header(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def quoted(text: str, key: str | None = None) -> str:
    """Shortens a server's words to one line, and hides the key, which some servers repeat."""
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
    if key:
        for spelling in (key, json.dumps(key)[1:-1], key.replace("/", "\\/")):
            text = text.replace(spelling, f"<{KEY_VARIABLE}>")
    return " ".join(text.split())[:400]


def listed(setting: object) -> list[object]:
    """Returns the addresses in a key that takes one or several. An empty list counts as one malformed address."""
    return setting if isinstance(setting, list) and setting else [setting]


def chat_endpoint(given: object, name: str) -> str:
    return _endpoint(given, name, "/chat/completions")


def completions_endpoint(given: object, name: str) -> str:
    return _endpoint(given, name, "/completions")


def root_of(endpoint: str) -> str:
    return endpoint.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")


def _endpoint(given: object, name: str, path: str) -> str:
    """Accepts a server's root, its /v1, or the endpoint itself, as the value of the key `name`.

    The errors do not repeat the address, because a malformed one may hold a secret.
    """
    try:
        url = httpx.URL(str(given))
    except httpx.InvalidURL:
        url = httpx.URL()
    on_socket = url.scheme == "unix" and url.host in ("", "localhost") and _ON_SOCKET.fullmatch(url.path)
    is_http = url.scheme in ("http", "https") and url.host and (url.port or 0) <= 65535
    if not (on_socket or is_http):
        raise UserError(f"{name} must be an address like http://localhost:8000/v1 or unix:/folder/name.sock.")
    if url.userinfo or url.query:
        raise UserError(f"{name} may hold no password and no query; put the key in {KEY_VARIABLE}.")
    route = on_socket["route"] if on_socket else url.path
    base = route.rstrip("/").removesuffix(path) or "/v1"
    if on_socket:
        return socket_address(Path(on_socket["socket"])) + base + path
    return str(url.copy_with(path=base + path))


def socket_address(path: Path) -> str:
    """Returns the root URL of a server that listens at `path`, which is absolute and ends in .sock."""
    return f"unix://localhost{quote(str(path))}"


def client_options(*urls: str) -> dict[str, Any]:
    """Returns the arguments with which an httpx client can reach these URLs. Each client needs its own."""
    all_on_sockets = all(url.startswith("unix:") for url in urls)
    return {"mounts": {"unix://": _SocketTransport()}, "trust_env": not all_on_sockets}


class _SocketTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Opens a connection for each request. That costs little on a socket, and leaves nothing to close or go stale."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        options, plain = _as_http(request)
        return httpx.HTTPTransport(**options).handle_request(plain)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        options, plain = _as_http(request)
        return await httpx.AsyncHTTPTransport(**options).handle_async_request(plain)


def _as_http(request: httpx.Request) -> tuple[dict[str, Any], httpx.Request]:
    """Returns the options of a transport to the request's socket, and the request as that server should see it."""
    parts = _ON_SOCKET.fullmatch(request.url.path)
    assert parts
    url = request.url.copy_with(scheme="http", path=parts["route"] or "/")
    plain = httpx.Request(
        request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
    )
    # There is no TLS here, and loading the certificates would take longer than the request.
    return {"uds": parts["socket"], "verify": False, "limits": httpx.Limits(max_keepalive_connections=0)}, plain
