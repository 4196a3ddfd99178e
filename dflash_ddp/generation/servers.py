"""Answers from OpenAI-compatible servers."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import islice

import httpx

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.engines.endpoints import KEY_VARIABLE, chat_endpoint, key_header
from dflash_ddp.generation.turns import Dialogue, Question, assistant_message

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
RETRIES_WHEN_FUTILE = 4  # for an answer that stays empty, or an address at which nothing has ever listened
WINDOW = 16  # times the concurrency: how far finished conversations may run ahead of a slow one
CONTROL = Question([{"role": "user", "content": "Say hello."}], None)


@dataclass
class Server:
    url: str
    busy: int = 0
    failures: int = 0  # in a row
    rests_until: float = 0.0
    is_transformers: bool = False


class Failure(Exception):
    """A request failed in a way that may pass."""

    def __init__(self, reason: str, wait_s: float = 0.0, unreachable: bool = False, empty: bool = False) -> None:
        super().__init__(reason)
        self.wait_s, self.unreachable, self.empty = wait_s, unreachable, empty


class Servers:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.asked = settings, settings.regenerate
        urls = self.asked.url if isinstance(self.asked.url, list) and self.asked.url else [self.asked.url]
        self._servers = [Server(chat_endpoint(url, "regenerate.url")) for url in urls]
        self._reached = False
        self._headers = {"Content-Type": "application/json"} | key_header()
        self._key = self._headers.get("Authorization", "").removeprefix("Bearer ")

    def answer(self, dialogues: Iterator[Dialogue], write: Callable[[list[Dialogue]], None]) -> None:
        """Answer every turn of `dialogues`, and write them in order."""
        asyncio.run(self._answer(dialogues, write))

    async def _answer(self, dialogues: Iterator[Dialogue], write: Callable[[list[Dialogue]], None]) -> None:
        # A client for each request in flight: one shared pool scans all its connections at every request.
        idle: asyncio.Queue[httpx.AsyncClient] = asyncio.Queue()
        timeout, tls = httpx.Timeout(self.asked.timeout_s, connect=10), httpx.create_ssl_context()

        async def finish(dialogue: Dialogue) -> Dialogue:
            client = await idle.get()
            while dialogue.question:
                dialogue.hear(await self._reply(client, dialogue.question, dialogue.source.origin))
            idle.put_nowait(client)
            return dialogue

        window: deque[asyncio.Task[Dialogue]] = deque()
        async with AsyncExitStack() as clients:
            for _ in range(self.asked.concurrency):
                client = httpx.AsyncClient(headers=self._headers, timeout=timeout, verify=tls)
                idle.put_nowait(await clients.enter_async_context(client))
            try:
                while True:
                    fresh = islice(dialogues, WINDOW * self.asked.concurrency - len(window))
                    window.extend(asyncio.create_task(finish(dialogue)) for dialogue in fresh)
                    if not window:
                        return
                    write([await window.popleft()])
            finally:
                for task in window:
                    task.cancel()
                await asyncio.gather(*window, return_exceptions=True)

    async def _reply(self, client: httpx.AsyncClient, question: Question, origin: str) -> dict | Unusable:
        """A conversation is blamed for a refusal only if the same server, with the same settings, answers another."""
        server, reply = await self._ask(client, question, origin, self._servers)
        if isinstance(reply, Unusable):
            _, control = await self._ask(client, CONTROL, origin, [server])
            if isinstance(control, Unusable):
                raise UserError(
                    f"{server.url} does not answer even a greeting: {control.reason}. {control.detail}\n"
                    "Check the server, regenerate.model and regenerate.max_new_tokens; finished conversations are kept."
                )
        return reply

    async def _ask(
        self, client: httpx.AsyncClient, question: Question, origin: str, servers: list[Server]
    ) -> tuple[Server, dict | Unusable]:
        tried: list[str] = []
        while True:
            now, attempt = time.monotonic(), len(tried)
            server = min(servers, key=lambda each: (max(each.rests_until, now), tried.count(each.url), each.busy))
            tried.append(server.url)
            server.busy += 1
            try:
                await asyncio.sleep(server.rests_until - now)
                reply = await self._request(client, server, question)
                server.failures = 0
                return server, reply
            except Failure as failure:
                futile = failure.empty or (failure.unreachable and not self._reached)
                if attempt >= (min(self.asked.retries, RETRIES_WHEN_FUTILE) if futile else self.asked.retries):
                    if failure.empty:
                        return server, Unusable("the answer stayed empty")
                    raise UserError(
                        f"No answer for {origin} in {attempt + 1} tries. The last, at {server.url}: {failure}\n"
                        "Check the server and run the same command again; finished conversations are kept."
                    ) from None
                if not failure.empty and server.rests_until <= time.monotonic():  # Failing together counts once.
                    pause_s = _pause_s(server.failures, failure.wait_s)
                    server.rests_until, server.failures = time.monotonic() + pause_s, server.failures + 1
                    log.warning(f"{server.url}: {failure}; leaving it alone for {pause_s:g} s.")
            finally:
                server.busy -= 1
            await asyncio.sleep(_pause_s(attempt))

    async def _request(self, client: httpx.AsyncClient, server: Server, question: Question) -> dict | Unusable:
        as_transformers = server.is_transformers
        try:
            response = await client.post(server.url, content=json.dumps(self._body(question, as_transformers)))
        except httpx.TimeoutException as error:
            if isinstance(error, httpx.ConnectTimeout):
                raise Failure("cannot connect", unreachable=True) from None
            raise Failure(f"no reply within regenerate.timeout_s={self.asked.timeout_s:g}") from None
        except httpx.RequestError as error:
            reason = self._quote(f"{type(error).__name__} {error}")
            raise Failure(reason, unreachable=isinstance(error, httpx.ConnectError)) from None
        self._reached, status = True, response.status_code
        if status == 200:
            return _message(response.text)
        if status == 422 and "Unexpected fields" in response.text and not as_transformers:
            server.is_transformers = True
            return await self._request(client, server, question)
        said = f"HTTP {status} {self._quote(response.text)}".strip()
        if status in (400, 413, 422):
            return Unusable("the server refused it", said)
        if status in (408, 409, 429) or status >= 500:
            wait = response.headers.get("Retry-After", "")
            raise Failure(said, wait_s=min(int(wait), 600) if wait.isdecimal() else 0)
        remedy = (
            f"Set {KEY_VARIABLE} to its key" if status in (401, 403) else "Check regenerate.url and regenerate.model"
        )
        raise UserError(f"{server.url} said: {said}\n{remedy}.")

    def _body(self, question: Question, as_transformers: bool) -> dict:
        asked = self.asked
        body = {
            "model": asked.model or self.settings.target.name,
            "messages": [_on_the_wire(message) for message in question.messages],
            "max_tokens": asked.max_new_tokens,
            "temperature": asked.temperature,
            "top_p": asked.top_p,
        }
        # Servers take whatever a request leaves out from the model's generation_config.json, so all is spelt out.
        neutral = {"min_p": 0.0, "repetition_penalty": 1.0}
        if as_transformers:  # `transformers serve` refuses these as fields, and takes them in one of its own.
            sampling = {"do_sample": True, "top_k": asked.top_k} if asked.temperature else {"do_sample": False}
            body["generation_config"] = json.dumps(neutral | sampling)
        else:
            body |= neutral | {"top_k": asked.top_k or -1}
        optional = {"tools": question.tools, "chat_template_kwargs": template_variables(self.settings.data)}
        return body | {name: value for name, value in optional.items() if value}

    def _quote(self, text: str) -> str:
        """A server's words, short and on one line. Some repeat the key that they were sent."""
        if self._key:
            for spelling in (self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/")):
                text = text.replace(spelling, f"<{KEY_VARIABLE}>")
        return " ".join(text.split())[:400]


def _pause_s(failures: int, at_least_s: float = 0.0) -> float:
    return max(at_least_s, min(FIRST_PAUSE_S * 2 ** min(failures, 20), LONGEST_PAUSE_S))


def _on_the_wire(message: dict) -> dict:
    """The protocol wants arguments as a string, and knows neither of our marks."""
    sent = {name: value for name, value in message.items() if name not in ("finish_reason", "weight")}
    if reasoning := message.get("reasoning_content"):
        sent["reasoning"] = reasoning  # Recent versions of vLLM read only this name.
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = []
        for place, call in enumerate(calls):
            arguments = call["function"].get("arguments", {})
            function = call["function"] | {
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)
            }
            sent["tool_calls"].append({"id": f"given{place:04d}", "type": "function"} | call | {"function": function})
    return sent


def _message(reply: str) -> dict:
    try:
        choice = json.loads(reply)["choices"][0]
        said, finish = choice["message"], choice.get("finish_reason")
        content, reasoning = said.get("content") or "", said.get("reasoning_content") or said.get("reasoning") or ""
        calls = [
            {name: call["function"][name] for name in ("name", "arguments")} for call in said.get("tool_calls") or []
        ]
        blank = not (content.strip() or reasoning.strip() or calls)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Failure("the reply is not a chat completion") from None
    if finish in ("abort", "error"):  # What an engine that is shutting down says of half an answer.
        raise Failure(f"the answer ended with finish_reason={finish}")
    if blank and not (finish == "length" and content):
        raise Failure("the answer is empty", empty=True)
    for call in calls:
        with suppress(ValueError, TypeError):  # Arguments that are not JSON stay as the target wrote them.
            call["arguments"] = json.loads(call["arguments"] or "{}")
    return assistant_message(content, reasoning, calls, finish == "length")
