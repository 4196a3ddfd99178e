"""The HTTP client for OpenAI-compatible servers, which spreads requests over them and retries those that fail."""

import asyncio
import json
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import anyio
import httpx
from anyio.from_thread import start_blocking_portal

from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.endpoints import (
    client_options,
    key_header,
    quoted,
    root_of,
)

FIRST_PAUSE_S = 0.5  # The pause doubles with each failure in a row.
LONGEST_PAUSE_S = 30.0
LONGEST_PAUSE_BETWEEN_CHECKS_S = 10.0
LONGEST_RETRY_AFTER_S = 600
RETRIES_WHEN_FUTILE = 4
POLLS_PER_TIMEOUT = 4  # A silent server's counters are read this often within one timeout.
# This matches the token counters of vLLM, SGLang and llama.cpp, in Prometheus's text format.
_TOKEN_COUNTER = re.compile(r"^(?:vllm|sglang|llamacpp):(?:\w*tokens\w*|n_decode)_total\b.*$", re.MULTILINE)

Result = TypeVar("Result")


@dataclass(frozen=True)
class RetryPolicy:
    section: str  # Messages name the keys of this section of the settings.
    retries: int
    timeout_s: float
    # If this is true, the timeout runs only while the server shows no progress. A request may then wait in a healthy
    # server's queue for any time, and a long answer may take any time.
    waits_for_progress: bool = False
    patience_s: float | None = None  # The pool gives up once every server has been left out for this long.


@dataclass(eq=False)
class PooledServer:
    url: str  # This is the address of its chat or completions endpoint.
    in_flight: int = 0
    requests: int = 0
    failures_in_a_row: int = 0
    fault: str | None = None  # While this is set, the server is left out.
    timeouts: set[asyncio.Timeout] = field(default_factory=set)  # Each request in flight has one.
    has_answered: bool = False  # This is cleared at each poll for progress.


class BadReply(Exception):
    """A request failed, and another try may go better."""

    def __init__(self, reason: str, *, wait_s: float = 0.0, futile: bool = False, blames_server: bool = True) -> None:
        """The server is left out for at least `wait_s` if it is to blame. A `futile` failure gets few retries."""
        super().__init__(reason)
        self.wait_s = wait_s
        self.futile = futile
        self.blames_server = blames_server


class OutOfTries(Exception):
    """Every try of one request failed. The last one went to `server`, and ended in `fault`."""

    def __init__(self, tries: int, server: PooledServer, fault: BadReply) -> None:
        super().__init__(str(fault))
        self.tries = tries
        self.server = server
        self.fault = fault


class ServerPool:
    """Spreads requests over several servers, and tries a failed request again, on another server if there is one.

    A server that fails is left out for a pause. If the pool has a `check`, the server is instead left out until it
    passes that check, since a server that was started again may hold another model.

    The pool runs an event loop in a thread of its own. Any thread may call `submit` and `close`, and the async methods
    are for the functions that `submit` is given.
    """

    def __init__(
        self,
        urls: list[str],
        policy: RetryPolicy,
        key: str = "",
        check: Callable[[PooledServer], Awaitable[None]] | None = None,
    ) -> None:
        """`check` raises BadReply if it should be tried again, and UserError to end all requests for good."""
        self.servers = [PooledServer(url) for url in urls]
        self.has_abandoned_requests = False  # If it has, a server may still be working on one of them.
        self._policy = policy
        self._key = key
        self._check = check
        self._has_reached_a_server = False
        self._final_error: Exception | None = None
        self._servers_changed = asyncio.Event()

        self._tls = httpx.create_ssl_context()
        self._clients: list[httpx.AsyncClient] = []
        self._idle_clients: list[httpx.AsyncClient] = []

        self._submitted: set[Future[Any]] = set()
        self._submitting = threading.Lock()
        self._is_closed = False
        self._event_loop = ExitStack()
        self._portal = self._event_loop.enter_context(start_blocking_portal())
        self._event_loop.enter_context(self._portal.wrap_async_context_manager(self._running()))

    def submit(self, work: Callable[..., Awaitable[Result]], *arguments: Any) -> Future[Result]:
        """Starts an async function in the pool's thread."""
        with self._submitting:
            if self._is_closed:
                raise UserError("The job has ended.")
            future = self._portal.start_task_soon(work, *arguments)
            self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def close(self) -> None:
        """Cancels all unfinished work, and ends the pool's thread."""
        with self._submitting:
            if self._is_closed:
                return
            self._is_closed = True
        self._event_loop.close()

    async def ask(
        self, attempt: Callable[[PooledServer], Awaitable[Result]], only: PooledServer | None = None
    ) -> Result:
        """Calls `attempt` with a server until it raises no BadReply. Raises OutOfTries after the last retry."""
        tried: list[PooledServer] = []
        while True:
            server = await self._choose([only] if only else self.servers, tried)
            tried.append(server)
            server.in_flight += 1
            server.requests += 1
            try:
                result = await attempt(server)
                server.failures_in_a_row = 0
                return result
            except BadReply as fault:
                self.has_abandoned_requests = True
                retries = min(self._policy.retries, RETRIES_WHEN_FUTILE) if fault.futile else self._policy.retries
                is_last_try = len(tried) > retries
                # After the last try a pause would serve nobody, but a failed server must still be checked again.
                if fault.blames_server and (self._check or not is_last_try):
                    self._leave_out(server, fault)
                if is_last_try:
                    raise OutOfTries(len(tried), server, fault) from None
            finally:
                server.in_flight -= 1
            if not self._check:  # With a check, the next try goes at once to a server that has passed it.
                await asyncio.sleep(_pause_s(len(tried) - 1))

    async def check_all(self) -> None:
        """Runs the pool's check on each server. Raises OutOfTries for the first server that does not pass."""
        for server in self.servers:
            await self._check_until_it_passes(server, self._policy.retries)

    async def post(self, server: PooledServer, url: str, body: dict[str, Any]) -> httpx.Response:
        """Sends one request to an endpoint of `server`. Raises BadReply if no response comes."""
        try:
            async with self._timeout(server):
                with self._client() as client:
                    response = await client.post(url, content=json.dumps(body))
        except httpx.ConnectTimeout:
            raise BadReply("cannot connect", futile=not self._has_reached_a_server) from None
        except TimeoutError:
            reason = f"no reply within {self._policy.section}.timeout_s={self._policy.timeout_s:g}"
            if self._policy.waits_for_progress:
                reason += ", and no sign of progress"
            raise BadReply(reason) from None
        except httpx.RequestError as error:
            never_listened = isinstance(error, httpx.ConnectError) and not self._has_reached_a_server
            raise BadReply(self.quoted(f"{type(error).__name__} {error}"), futile=never_listened) from None
        self._has_reached_a_server = True
        if response.status_code == 200:
            server.has_answered = True
        return response

    async def get(self, url: str, **options: Any) -> httpx.Response:
        """Fetches a page, with no retry. `options` and the errors are those of httpx."""
        with self._client() as client:
            return await client.get(url, **options)

    async def token_counters(self, root: str, timeout_s: float) -> list[str]:
        """Returns the lines of /metrics that count tokens. A server may show none."""
        try:
            async with asyncio.timeout(timeout_s):
                response = await self.get(f"{root}/metrics", follow_redirects=True)
        except (httpx.RequestError, TimeoutError):
            return []
        return sorted(_TOKEN_COUNTER.findall(response.text))

    def raise_if_transient(self, response: httpx.Response) -> None:
        """Raises BadReply if the response's status says that a later try may succeed."""
        if response.status_code not in (408, 409, 429) and response.status_code < 500:
            return
        retry_after = response.headers.get("Retry-After", "")
        wait_s = min(int(retry_after), LONGEST_RETRY_AFTER_S) if retry_after.isdecimal() else 0
        raise BadReply(self.describe(response), wait_s=wait_s)

    def describe(self, response: httpx.Response) -> str:
        return f"HTTP {response.status_code} {self.quoted(response.text)}".strip()

    def quoted(self, text: str) -> str:
        return quoted(text, self._key)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as self._background:
            if self._policy.waits_for_progress:
                for server in self.servers:
                    self._background.start_soon(self._watch_progress, server)
            yield
            # This runs in the pool's thread, so no request starts while the others are being cancelled.
            self._fail_for_good(UserError("The job has ended."))
            for future in self._submitted.copy():
                if future.cancel():
                    self.has_abandoned_requests = True
            self._background.cancel_scope.cancel()
        for client in self._clients:
            await client.aclose()

    @contextmanager
    def _client(self) -> Iterator[httpx.AsyncClient]:
        """Lends a client for one request, because a shared client scans all its connections at every request."""
        if self._idle_clients:
            client = self._idle_clients.pop()
        else:
            # A server that shows progress may keep a request waiting for any time, so connecting needs its own limit.
            connect_s = 10 if self._policy.waits_for_progress else None
            client = httpx.AsyncClient(
                headers={"Content-Type": "application/json"} | key_header(self._key),
                timeout=httpx.Timeout(None, connect=connect_s),
                verify=self._tls,
                **client_options(*(server.url for server in self.servers)),
            )
            self._clients.append(client)
        try:
            yield client
        finally:
            self._idle_clients.append(client)

    async def _choose(self, servers: list[PooledServer], tried: list[PooledServer]) -> PooledServer:
        """Waits for a working server. It prefers one that this request has not tried, and then the least busy one."""
        try:
            async with asyncio.timeout(self._policy.patience_s):
                while not self._final_error and all(server.fault is not None for server in servers):
                    self._servers_changed.clear()
                    await self._servers_changed.wait()
        except TimeoutError:
            patience = f"{self._policy.section}.patience_s={self._policy.patience_s:g}"
            faults = "; ".join(f"{server.url}: {server.fault}" for server in servers)
            self._fail_for_good(UserError(f"No server came back in {patience}. {faults}."))
        if self._final_error:
            raise self._final_error
        working = [server for server in servers if server.fault is None]
        return min(working, key=lambda server: (tried.count(server), server.in_flight, server.requests))

    def _leave_out(self, server: PooledServer, fault: BadReply) -> None:
        if server.fault is not None or self._final_error:  # Requests that fail together count as one failure.
            return
        server.fault = str(fault)
        if self._check:
            warn_from_any_rank(f"{server.url} is left out until it answers again: {fault}.")
            self._background.start_soon(self._readmit_after_check, server)
        else:
            pause_s = max(fault.wait_s, _pause_s(server.failures_in_a_row))
            warn_from_any_rank(f"{server.url} is left out for {pause_s:g} s: {fault}.")
            self._background.start_soon(self._readmit_after_pause, server, pause_s)
        server.failures_in_a_row += 1

    async def _readmit_after_pause(self, server: PooledServer, pause_s: float) -> None:
        await asyncio.sleep(pause_s)
        self._readmit(server)

    async def _readmit_after_check(self, server: PooledServer) -> None:
        try:
            await self._check_until_it_passes(server, retries=None)
        except Exception as error:  # Nobody awaits this task, so the requests must raise its error.
            self._fail_for_good(error)
        else:
            warn_from_any_rank(f"{server.url} answers again.")

    async def _check_until_it_passes(self, server: PooledServer, retries: int | None) -> None:
        assert self._check
        for failures in count():
            try:
                await self._check(server)
                break
            except BadReply as fault:
                self.has_abandoned_requests = True
                server.fault = str(fault)
                if failures == retries:
                    raise OutOfTries(failures + 1, server, fault) from None
            await asyncio.sleep(min(_pause_s(failures), LONGEST_PAUSE_BETWEEN_CHECKS_S))
        self._readmit(server)

    def _readmit(self, server: PooledServer) -> None:
        server.fault = None
        self._servers_changed.set()

    def _fail_for_good(self, error: Exception) -> None:
        self._final_error = self._final_error or error
        self._servers_changed.set()

    @asynccontextmanager
    async def _timeout(self, server: PooledServer) -> AsyncIterator[None]:
        """Limits the time of a whole request. httpx's own timeout would start again with every byte."""
        async with asyncio.timeout(self._policy.timeout_s) as timeout:
            server.timeouts.add(timeout)
            try:
                yield
            finally:
                server.timeouts.remove(timeout)

    async def _watch_progress(self, server: PooledServer) -> None:
        """Restarts the timeouts of a server's requests whenever it has answered one, or its token counters rise."""
        interval_s = self._policy.timeout_s / POLLS_PER_TIMEOUT
        root = root_of(server.url)
        earlier: list[str] = []
        silent_polls = 0
        while True:
            await asyncio.sleep(interval_s)
            if server.has_answered or not server.timeouts:
                server.has_answered = False
                earlier = []
                silent_polls = 0
                self._restart_timeouts(server)
                continue
            silent_polls += 1
            counters = await self.token_counters(root, interval_s)
            if earlier and counters and counters != earlier:
                self._restart_timeouts(server)
                if silent_polls % POLLS_PER_TIMEOUT == 0:
                    silent_s = silent_polls * interval_s
                    warn_from_any_rank(f"{root} has finished no answer in {silent_s:g} s, but still generates.")
            earlier = counters or earlier

    def _restart_timeouts(self, server: PooledServer) -> None:
        deadline = asyncio.get_running_loop().time() + self._policy.timeout_s
        for timeout in server.timeouts:
            if not timeout.expired():
                timeout.reschedule(deadline)


def _pause_s(failures: int) -> float:
    return min(FIRST_PAUSE_S * 2 ** min(failures, 20), LONGEST_PAUSE_S)
