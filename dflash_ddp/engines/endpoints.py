"""An OpenAI-compatible server's address and key."""

import os

import httpx

from dflash_ddp.core.errors import UserError

KEY_VARIABLE = "OPENAI_API_KEY"


def key_header() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header; set it again.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def chat_endpoint(given: object, name: str) -> str:
    """The chat endpoint, from a server's root, its /v1, or the endpoint itself. A bad one may hold a secret."""
    try:
        url = httpx.URL(str(given))
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise UserError(f"{name} must be an address like http://localhost:8000/v1.")
    if url.userinfo or url.query:
        raise UserError(f"{name} may hold no password and no query; put the key in {KEY_VARIABLE}.")
    base = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return str(url.copy_with(path=f"{base}/chat/completions"))
