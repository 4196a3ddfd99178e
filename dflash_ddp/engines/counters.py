"""Timed requests to a running server, and that server's own count of accepted drafts.

These requests do not go through the pool in `client`, because a retry would spoil both the timing and the count.
The counters' names are those of vLLM 0.32 to 0.36, SGLang 0.5.23 and 1.0.1, and the llama.cpp in
llama-cpp-python 0.3.38.
"""

import math
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import httpx

from dflash_ddp.config.sections import EvaluateSettings
from dflash_ddp.core.console import Progress
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines import image_requests
from dflash_ddp.engines.endpoints import (
    KEY_VARIABLE,
    api_key,
    chat_endpoint,
    client_options,
    key_header,
    quoted,
    root_of,
)
from dflash_ddp.images.marks import has_images
from dflash_ddp.images.tokens import ImageTokens

ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}  # The keys are what servers call themselves.
_NO_PENALTY = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Prompt(NamedTuple):
    token_ids: list[int]  # A prompt is sent as ids, so that the server's chat template plays no part.
    most: int  # The answer has at most this many tokens.
    seed: int | None = None
    images: ImageTokens | None = None  # A prompt that has images needs this.


class Reply(NamedTuple):
    token_ids: list[int]
    seconds: float
    counts: dict[str, Any]  # Only SGLang counts drafts for each request.


@dataclass(frozen=True)
class Traffic:
    """The replies to some requests, and the server's count of its rounds of drafts meanwhile."""

    replies: list[Reply]
    rounds: int
    kept: list[int]  # For each draft of a round, this counts the rounds that kept it.
    verified: list[int]  # This counts the rounds that checked it, and is empty where the server does not say.

    @classmethod
    def total(cls, parts: Sequence["Traffic"]) -> "Traffic":
        replies = [reply for part in parts for reply in part.replies]
        kept = _by_position([part.kept for part in parts])
        verified = _by_position([part.verified for part in parts])
        return cls(replies, sum(part.rounds for part in parts), kept, verified)

    @property
    def tokens(self) -> int:
        return sum(len(reply.token_ids) for reply in self.replies)

    @property
    def acceptance_length(self) -> float:
        """The tokens per round. A step without drafts is a round too, and drafts past an answer's end gain nothing."""
        gained = self.tokens - len(self.replies)
        return gained / max(self.rounds, gained - sum(self.kept))


class Server:
    """A running vLLM, SGLang or llama.cpp server. Messages call it by the words in `named`."""

    def __init__(self, client: httpx.Client, named: str, keys: EvaluateSettings) -> None:
        self.named = named
        self._client = client
        self._keys = keys
        model = client.get("/v1/models").raise_for_status().json()["data"][0]
        self.model = model["id"]
        self.kind = model["owned_by"]
        if self.kind not in ENGINES:
            raise UserError(f"{named} is neither vLLM nor SGLang nor llama.cpp, so its counters are unknown.")

    def run(self, prompts: Sequence[Prompt], concurrency: int, label: str = "", steady: bool = False) -> Traffic:
        """Has the server answer `prompts`, and counts its drafts.

        The counters of vLLM and llama.cpp span all requests, so the server should be otherwise idle.
        With `steady`, further requests hold the load until the last of `prompts` is answered. Their replies come last.
        """
        fillers = prompts if steady and concurrency > 1 else []
        with _errors_of(self.named):
            if self.kind == "sglang":
                replies = self._replies(prompts, fillers, concurrency, label)
                return Traffic(replies, *_sglang_counts([reply.counts for reply in replies]), verified=[])
            before = self._counters()
            replies = self._replies(prompts, fillers, concurrency, label)
            after = self._counters()
        kept = _gained(before.kept, after.kept)
        verified = _gained(before.verified, after.verified)
        return Traffic(replies, after.rounds - before.rounds, kept, verified)

    def _replies(
        self, prompts: Sequence[Prompt], fillers: Sequence[Prompt], concurrency: int, label: str
    ) -> list[Reply]:
        progress = Progress(label, len(prompts)) if label else None
        pool = ThreadPoolExecutor(concurrency)
        try:
            requests = [pool.submit(self._complete, prompt) for prompt in (*prompts, *fillers)]
            for request in requests[: len(prompts)]:
                request.result()
                if progress:
                    progress.advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return [request.result() for request in requests if not request.cancelled()]

    def _complete(self, prompt: Prompt) -> Reply:
        """Sends one prompt. The sampling is spelt out, since a server has defaults of its own."""
        started = time.perf_counter()
        keys = self._keys
        ids = prompt.token_ids
        sampling = {"temperature": keys.temperature, "top_p": keys.top_p, "top_k": keys.top_k or -1, "min_p": 0}
        seed = {} if prompt.seed is None else {"seed": prompt.seed}
        salt = secrets.token_hex(8)  # This keeps the prompt from being read from the server's prefix cache.
        counts = {}

        def post(path: str, body: dict[str, Any]) -> Any:
            return self._client.post(path, json=body).raise_for_status().json()

        if has_images(ids):
            answer = self._complete_with_images(prompt, sampling | _NO_PENALTY, salt)
        elif self.kind == "vllm":
            body = {"model": self.model, "prompt": ids, "max_tokens": prompt.most} | _NO_PENALTY
            body |= {"return_token_ids": True, "cache_salt": salt}
            answer = post("/v1/completions", body | sampling | seed)["choices"][0]["token_ids"]
        elif self.kind == "sglang":
            options = sampling | {"max_new_tokens": prompt.most} | _NO_PENALTY
            reply = post("/generate", {"input_ids": ids, "sampling_params": options, "extra_key": salt})
            answer = reply["output_ids"]
            counts = reply["meta_info"]
        else:
            body = {"prompt": ids, "n_predict": prompt.most, "return_tokens": True, "cache_prompt": False}
            body |= {"samplers": ["temperature", "top_k", "top_p"], "mirostat": 0}  # Mirostat would replace them.
            answer = post("/completion", body | sampling | seed | {"top_k": keys.top_k})["tokens"]
        return Reply(answer, time.perf_counter() - started, counts)

    def _complete_with_images(self, prompt: Prompt, sampling: dict[str, Any], salt: str) -> list[int]:
        images = prompt.images
        assert images
        if self.kind != "vllm":
            raise UserError(
                f"{self.named} is {ENGINES[self.kind]}, and only vLLM can be measured on prompts with images. Set "
                "evaluate.path to prompts of text, or evaluate.suites to standard benchmarks."
            )
        sampling = sampling | {"max_tokens": prompt.most, "seed": prompt.seed}
        body = image_requests.request_body(images, prompt.token_ids, sampling) | {"cache_salt": salt}
        response = self._client.post(image_requests.PATH, json=body)
        if response.status_code in (400, 403, 404):
            raise UserError(f"{self.named} says: {quoted(response.text)}\n{image_requests.REMEDY}.")
        reply = response.raise_for_status().json()
        image_requests.require_our_prompt(images, prompt.token_ids, reply["prompt_token_ids"], self.named)
        return reply["choices"][0]["token_ids"]

    def _counters(self) -> Traffic:
        """Returns the counts since the server's start, summed over its replicas."""
        page = self._client.get("/metrics").raise_for_status().text
        prefix = f"^{self.kind}:spec_decode_num_"

        def by_position(name: str) -> list[int]:
            counts = Counter[int]()
            line = rf'{prefix}{name}_tokens_per_pos_total{{.*\bposition="(\d+)".*}} (\S+)'
            for position, count in re.findall(line, page, re.MULTILINE):
                counts[int(position)] += round(float(count))
            return [counts[position] for position in sorted(counts)]

        rounds = re.findall(rf"{prefix}drafts_total(?:{{.*}})? (\S+)", page, re.MULTILINE)
        return Traffic([], round(sum(map(float, rounds))), by_position("accepted"), by_position("verified"))


@contextmanager
def server_at(keys: EvaluateSettings, key: str) -> Iterator[Server]:
    """Connects to the server whose address is in the setting evaluate.`key`."""
    root = root_of(chat_endpoint(getattr(keys, key), f"evaluate.{key}"))
    named = f"evaluate.{key}={root}"
    # No connection is reused: llama.cpp closes one after a few requests, and the request that meets that fails.
    # The limit alone is not enough, since under load one thread takes an idle connection before another has closed it.
    headers = key_header(api_key()) | {"Connection": "close"}
    options: dict[str, Any] = {"timeout": httpx.Timeout(600, connect=10), "headers": headers}
    options |= client_options(root)
    with httpx.Client(base_url=root, limits=httpx.Limits(max_keepalive_connections=0), **options) as client:
        with _errors_of(named):
            server = Server(client, named, keys)
        yield server


@contextmanager
def _errors_of(named: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        remedy = (
            f"Put its key in {KEY_VARIABLE}." if status in (401, 403) else f"It says: {quoted(error.response.text)}"
        )
        raise UserError(f"{named} answered {error.request.url.path} with {status}. {remedy}") from None
    except httpx.HTTPError as error:
        raise UserError(f"{named} does not answer ({error}); start the server first.") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{named} does not answer as vLLM, SGLang or llama.cpp does; check the address.") from None


def _by_position(parts: list[list[int]]) -> list[int]:
    return [sum(counts) for counts in zip_longest(*parts, fillvalue=0)]


def _gained(before: list[int], after: list[int]) -> list[int]:
    """Returns how much each count has risen. llama.cpp has no counts by position before its first round."""
    return [now - earlier for earlier, now in zip_longest(before, after, fillvalue=0)]


def _sglang_counts(requests: list[dict[str, Any]]) -> tuple[int, list[int]]:
    """Returns the rounds, and for each draft the rounds that kept it.

    A request's histogram counts the rounds that kept no draft, one draft, two drafts and so on.
    """
    drafted = [each for each in requests if each.get("spec_verify_ct")]
    drafts = max((math.ceil(each["spec_num_proposed_drafts"] / each["spec_verify_ct"]) for each in drafted), default=0)
    kept = [0] * drafts
    for request in drafted:
        for position in range(drafts):
            kept[position] += sum(request["spec_correct_drafts_histogram"][position + 1 :])
    return sum(each["spec_verify_ct"] for each in drafted), kept
