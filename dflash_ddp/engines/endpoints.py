"""An OpenAI-compatible server's address and key."""

import json
import os

import httpx

from dflash_ddp.core.errors import UserError

KEY_VARIABLE = "OPENAI_API_KEY"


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
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise UserError(f"{name} must be an address like http://localhost:8000/v1.")
    if url.userinfo or url.query:
        raise UserError(f"{name} may hold no password and no query; put the key in {KEY_VARIABLE}.")
    base = url.path.rstrip("/").removesuffix(path) or "/v1"
    return str(url.copy_with(path=base + path))
