"""The time limit of requests to one server. It runs only while the server shows no progress.

A request may wait in a healthy server's queue for any time, and a long answer may take any time.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from dflash_ddp.core.console import warn_from_any_rank

LOOKS = 4  # at the server, within one time limit
# The token counters of vLLM, SGLang and llama.cpp, in Prometheus's text format.
_COUNTER = re.compile(r"^(?:vllm|sglang|llamacpp):(?:\w*tokens\w*|n_decode)_total\b.*$", re.MULTILINE)


class ServerProgress:
    def __init__(self, root: str, timeout_s: float) -> None:
        self._root, self._timeout_s = root, timeout_s
        self._limits = set[asyncio.Timeout]()  # of the requests in flight
        self._has_answered = False  # since the last look

    @asynccontextmanager
    async def limit(self) -> AsyncIterator[None]:
        """Around one request. It raises TimeoutError. httpx's own limit would start again with every byte."""
        async with asyncio.timeout(self._timeout_s) as limit:
            self._limits.add(limit)
            try:
                yield
            finally:
                self._limits.remove(limit)

    def note_answer(self) -> None:
        self._has_answered = True

    async def watch(self, client: httpx.AsyncClient) -> None:
        """Until it is cancelled. It reads the server's counters only while no answers come."""
        before: list[str] = []
        silent_looks = 0
        while True:
            await asyncio.sleep(self._timeout_s / LOOKS)
            if self._has_answered or not self._limits:
                self._has_answered, before, silent_looks = False, [], 0
                self._start_again()
                continue
            silent_looks += 1
            now = await self._counters(client)
            if before and now and now != before:
                self._start_again()
                if silent_looks % LOOKS == 0:
                    silent_s = silent_looks * self._timeout_s / LOOKS
                    warn_from_any_rank(f"{self._root} has finished no answer in {silent_s:g} s, but still generates.")
            before = now or before

    def _start_again(self) -> None:
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(deadline)

    async def _counters(self, client: httpx.AsyncClient) -> list[str]:
        """Empty where the server shows none."""
        try:
            async with asyncio.timeout(self._timeout_s / LOOKS):
                response = await client.get(f"{self._root}/metrics", follow_redirects=True)
        except (httpx.RequestError, TimeoutError):
            return []
        return sorted(_COUNTER.findall(response.text))
