"""Answers from OpenAI-compatible servers."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

import httpx
from anyio.from_thread import start_blocking_portal

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Outage, UserError
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.generated import EMPTY, REFUSED
from dflash_ddp.engines.endpoints import KEY_VARIABLE, chat_endpoint, client_options, key_header, quoted
from dflash_ddp.generation.protocol import Failure, as_completion, read_reply, request_body
from dflash_ddp.generation.served_prompts import ServedPrompts
from dflash_ddp.generation.server_progress import ServerProgress
from dflash_ddp.generation.turns import Dialogue, Question
from dflash_ddp.target.identity import stop_tokens

# Times the requests in flight: how far finished conversations may run ahead of a slow one. A server stays full while
# the longest conversation takes less than this many times the mean, as 2,048 tokens do beside answers of 64.
SERVED_WINDOW = 32
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
STOP_CHECK_S = 0.25  # between looks for a request to stop, while an answer is awaited
RETRIES_WHEN_FUTILE = 4  # for an answer that stays empty, or an address at which nothing has ever listened
GREETING = Question([{"role": "user", "content": "Say hello."}], None)
_CHAT = "/chat/completions"
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_TOOL = {"type": "function", "function": {"name": "clock", "description": "The time.", "parameters": _NO_ARGUMENTS}}


@dataclass
class Server:
    url: str  # of its chat endpoint
    progress: ServerProgress
    context: int | None = None  # in tokens, once it has been asked
    busy: int = 0
    failures: int = 0  # in a row
    rests_until: float = 0.0
    is_transformers: bool = False

    def endpoint(self, path: str) -> str:
        return self.url.removesuffix(_CHAT) + path


class NoAnswer(Outage):
    """Every try of one request failed."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}\nCheck the server and run the same command again; finished conversations are kept.")
        self.what = what


def given_servers(settings: Settings, check_stop: Callable[[], None] = lambda: None) -> "Servers":
    given = settings.regenerate.url
    urls = given if isinstance(given, list) and given else [given]
    return Servers(settings, [chat_endpoint(url, "regenerate.url") for url in urls], key_header(), check_stop)


class Servers:
    def __init__(
        self,
        settings: Settings,
        urls: list[str],
        key: dict[str, str],
        check_stop: Callable[[], None] = lambda: None,
        ours: bool = False,
    ) -> None:
        """A server of `ours` limits the answers' length itself.

        `check_stop` raises once the job has been asked to stop.
        """
        self._check_stop = check_stop
        self.settings, self.asked, self._ours = settings, settings.regenerate, ours
        self._servers = [
            Server(url, ServerProgress(url.removesuffix(_CHAT).removesuffix("/v1"), self.asked.timeout_s))
            for url in urls
        ]
        self._reached, self._prompts = False, ServedPrompts(settings)
        self._stop_tokens = stop_tokens(settings.target) if ours else []
        self._headers = {"Content-Type": "application/json"} | key
        self._key = self._headers.get("Authorization", "").removeprefix("Bearer ")

    def answer(self, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
        """Requests go on in a thread of their own while this one reads, writes or waits."""
        window: deque[Future[Dialogue]] = deque()
        turns = asyncio.Semaphore(self.asked.concurrency)  # Unlike a queue of clients, it serves the oldest first.
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self._clients()) as idle:
            try:
                while True:
                    for dialogue in islice(dialogues, SERVED_WINDOW * self.asked.concurrency - len(window)):
                        window.append(portal.start_task_soon(self._finish, dialogue, turns, idle))
                    if not window:
                        return
                    while not wait([window[0]], STOP_CHECK_S).done:
                        self._check_stop()
                    yield window.popleft().result()
                    self._check_stop()
            finally:
                portal.call(_cancel, window)

    @asynccontextmanager
    async def _clients(self) -> AsyncIterator[list[httpx.AsyncClient]]:
        """One for each request in flight: a shared pool scans all its connections at every request."""
        timeout, tls = httpx.Timeout(None, connect=10), httpx.create_ssl_context()
        async with AsyncExitStack() as stack:

            async def new_client() -> httpx.AsyncClient:
                options = client_options(*(server.url for server in self._servers))
                client = httpx.AsyncClient(headers=self._headers, timeout=timeout, verify=tls, **options)
                return await stack.enter_async_context(client)

            for server in self._servers:
                watching = asyncio.create_task(server.progress.watch(await new_client()))
                stack.callback(watching.cancel)
            yield [await new_client() for _ in range(self.asked.concurrency)]

    async def _finish(self, dialogue: Dialogue, turns: asyncio.Semaphore, idle: list[httpx.AsyncClient]) -> Dialogue:
        async with turns:
            client = idle.pop()
            try:
                while dialogue.question:
                    dialogue.hear(await self._reply(client, dialogue.question, dialogue.source.origin))
            finally:
                idle.append(client)
        return dialogue

    async def _reply(self, client: httpx.AsyncClient, question: Question, origin: str) -> dict | Unusable:
        """A conversation is blamed for a refusal only if the same server, with the same settings, answers another."""
        try:
            server, reply = await self._ask(client, question, origin, self._servers)
        except Unusable as refusal:  # ours, before any request
            return refusal
        if not isinstance(reply, Unusable):
            return reply
        _, control = await self._ask(client, GREETING, origin, [server])
        if isinstance(control, Unusable):
            raise UserError(
                f"{server.url} does not answer even a greeting: {control.reason}. {control.detail}\n"
                "Check the server, regenerate.model and regenerate.max_new_tokens; finished conversations are kept."
            )
        if question.tools:
            _, control = await self._ask(client, replace(GREETING, tools=[_TOOL]), origin, [server])
            if isinstance(control, Unusable):
                raise UserError(
                    f"{server.url} answers no conversation that has tools, such as {origin}: {control}\n"
                    "Start vLLM with --enable-auto-tool-choice and --tool-call-parser, or SGLang with "
                    "--tool-call-parser; finished conversations are kept."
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
                        return server, Unusable(EMPTY)
                    raise NoAnswer(
                        f"No answer for {origin} in {attempt + 1} tries. The last, at {server.url}: {failure}"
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
        url, body = self._addressed(server, question)
        response = await self._post(client, server, url, body)
        if response.status_code == 400 and "max_tokens" in body:
            response = await self._in_the_room_left(client, server, url, body) or response
        status = response.status_code
        if status == 200:
            server.progress.note_answer()
            if (answer := read_reply(response.text)) is None:
                raise Failure(f"the reply is not a chat completion: {self._quote(response.text)}")
            if isinstance(answer, Unusable):
                return answer
            return answer | self._prompts.ids_of(question, answer, response.json())
        if status == 422 and "Unexpected fields" in response.text and not as_transformers:
            server.is_transformers = True
            return await self._request(client, server, question)
        said = f"HTTP {status} {self._quote(response.text)}".strip()
        if status in (400, 413, 422) or (status == 404 and url != server.url):
            return Unusable(REFUSED, said)
        if status == 500 and self._ours and question.messages is not GREETING.messages:
            return Unusable(REFUSED, said)  # A parser may fail on one answer. The greeting shows if the server lives.
        if status in (408, 409, 429) or status >= 500:
            after = response.headers.get("Retry-After", "")
            raise Failure(said, wait_s=min(int(after), 600) if after.isdecimal() else 0)
        remedy = (
            f"Set {KEY_VARIABLE} to its key" if status in (401, 403) else "Check regenerate.url and regenerate.model"
        )
        raise UserError(f"{server.url} said: {said}\n{remedy}.")

    def _addressed(self, server: Server, question: Question) -> tuple[str, dict]:
        """The endpoint and the body of a request."""
        body = request_body(question, self.settings, server.is_transformers)
        if self._ours:  # vLLM would miss those that only config.json names.
            body["stop_token_ids"] = self._stop_tokens
        if (prompt := self._prompts.rendered(question)) is not None:
            return server.endpoint("/completions"), as_completion(body, prompt, server.is_transformers)
        if self._ours:  # Given a limit, vLLM 0.32 refuses a prompt that leaves less room than that.
            del body["max_tokens"]
        return server.url, body if server.is_transformers else body | self._prompts.effort(question)

    async def _post(self, client: httpx.AsyncClient, server: Server, url: str, body: dict) -> httpx.Response:
        try:
            async with server.progress.limit():
                response = await client.post(url, content=json.dumps(body))
        except httpx.ConnectTimeout:
            raise Failure("cannot connect", unreachable=True) from None
        except TimeoutError:
            limit = f"regenerate.timeout_s={self.asked.timeout_s:g}"
            raise Failure(f"no reply within {limit}, and no sign of progress") from None
        except httpx.RequestError as error:
            reason = self._quote(f"{type(error).__name__} {error}")
            raise Failure(reason, unreachable=isinstance(error, httpx.ConnectError)) from None
        self._reached = True
        return response

    async def _in_the_room_left(
        self, client: httpx.AsyncClient, server: Server, url: str, body: dict
    ) -> httpx.Response | None:
        """Servers refuse a prompt that leaves less room than max_tokens. None if that was not the cause.

        A request for one token tells the prompt's length as the server counts it, whatever its template is.
        """
        server.context = server.context or await self._context(client, server, body["model"])
        if not server.context:
            return None
        probe = await self._post(client, server, url, body | {"max_tokens": 1})
        if not probe.is_success:
            return probe
        try:
            room = server.context - probe.json()["usage"]["prompt_tokens"]
        except (ValueError, LookupError, TypeError):
            return None
        if room > body["max_tokens"]:
            return None
        response = await self._post(client, server, url, body | {"max_tokens": room})
        if response.status_code == 400 and room > 1:  # Some servers keep the context's last place free.
            return await self._post(client, server, url, body | {"max_tokens": room - 1})
        return response

    async def _context(self, client: httpx.AsyncClient, server: Server, model: str) -> int | None:
        """As vLLM and SGLang list it. An adapter has that of its base, which comes first."""
        with suppress(httpx.RequestError, ValueError, LookupError, TypeError):
            listed = (await client.get(server.endpoint("/models"), timeout=self.asked.timeout_s)).json()["data"]
            named = [each for each in listed if each["id"] == model and each.get("max_model_len")]
            return int((named or listed)[0]["max_model_len"])
        return None

    def _quote(self, text: str) -> str:
        return quoted(text, self._key)


def _cancel(window: deque[Future[Dialogue]]) -> None:
    """In the requests' own thread, so that none starts while the others are being cancelled."""
    for task in window:
        task.cancel()


def _pause_s(failures: int, at_least_s: float = 0.0) -> float:
    return max(at_least_s, min(FIRST_PAUSE_S * 2 ** min(failures, 20), LONGEST_PAUSE_S))
