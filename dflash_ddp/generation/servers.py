"""The engines that generate through servers: those in regenerate.url, or a vLLM that a replica starts and stops."""

import asyncio
import io
import json
import shlex
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path

import httpx
from PIL import Image

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log, warn_from_any_rank
from dflash_ddp.core.errors import Outage, Stopped, UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.generated import EMPTY, REFUSED
from dflash_ddp.data.templates.chat_template import Template, template_variables
from dflash_ddp.engines.client import BadReply, OutOfTries, PooledServer, RetryPolicy, ServerPool
from dflash_ddp.engines.endpoints import KEY_VARIABLE, api_key, chat_endpoint, listed
from dflash_ddp.engines.launcher import last_value, last_words, server_environment, target_arguments, vllm_server
from dflash_ddp.engines.sizing import GpuMemory, engine_arguments
from dflash_ddp.generation.protocol import EmptyAnswer, ServedPrompts, as_completion, read_reply, request_body
from dflash_ddp.generation.turns import Dialogue, Question
from dflash_ddp.images.marks import MARK, keys_in
from dflash_ddp.images.store import ImageStore
from dflash_ddp.target.checkpoint_files import stamp_of, weight_files
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import merged

# Finished conversations may run ahead of a slow one by this many times the requests in flight. A server stays full
# while the longest conversation takes less than this many times the mean, as 2,048 tokens do beside answers of 64.
SERVED_WINDOW = 32
STOP_CHECK_S = 0.25  # While an answer is awaited, we look for a request to stop this often.
FUTILE_STARTS = 3  # Our own server is given up after this many starts in a row that finish no conversation.

GREETING = Question([{"role": "user", "content": "Say hello."}], None)
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_TOOL = {"type": "function", "function": {"name": "clock", "description": "The time.", "parameters": _NO_ARGUMENTS}}

# These are vLLM's parsers of tool calls and of reasoning, by a mark in the chat template. The first that fits is taken.
_CALL_PARSERS = {
    "<|channel|>": "openai",
    "<|tool_call>": "gemma4",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<minimax:tool_call>": "minimax_m2",
    "<seed:tool_call>": "seed_oss",
    "[TOOL_CALLS]": "mistral",
    "<arg_key>": "glm45",
    "<parameter=": "qwen3_coder",
    "<tool_call>": "hermes",
    "ipython": "llama3_json",
}
_REASONING_PARSERS = {"<|channel|>": "openai_gptoss", "<|channel>": "gemma4", "<arg_key>": "glm45"}


class NoAnswer(Outage):
    """Every try of one request failed."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}\nCheck the server and run the same command again; finished conversations are kept.")
        self.what = what


class DidNotStart(UserError):
    """The first start of our own server failed, before any dialogue was read."""


@dataclass
class _Traits:
    """What we have learnt about one server from its replies."""

    context: int | None = None  # in tokens
    is_transformers: bool = False  # `transformers serve` takes some sampling options in a field of its own.


def given_servers(settings: Settings, check_stop: Callable[[], None] = lambda: None) -> "Servers":
    """Returns the engine for regenerate.url. It checks the addresses and the key, but sends nothing yet."""
    urls = [chat_endpoint(url, "regenerate.url") for url in listed(settings.regenerate.url)]
    return Servers(settings, urls, api_key(), check_stop)


class Servers:
    """Answers dialogues through the chat endpoints in `urls`."""

    _pool: ServerPool  # This is open while `answer` runs.

    def __init__(
        self,
        settings: Settings,
        urls: list[str],
        key: str = "",
        check_stop: Callable[[], None] = lambda: None,
        ours: bool = False,
    ) -> None:
        """`check_stop` raises once the job has been asked to stop. `ours` is true for a vLLM that we have started."""
        self._settings = settings
        self._urls = urls
        self._key = key
        self._check_stop = check_stop
        self._ours = ours
        self._traits = {url: _Traits() for url in urls}
        self._prompts = ServedPrompts(settings)
        self._stop_tokens = stop_tokens(settings.target) if ours else []

    def answer(self, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
        """Yields the dialogues in order. Requests go on in the pool's thread while this one reads, writes or waits."""
        keys = self._settings.regenerate
        policy = RetryPolicy("regenerate", keys.retries, keys.timeout_s, waits_for_progress=True)
        in_flight = asyncio.Semaphore(keys.concurrency)  # It admits the oldest conversation first.
        window: deque[Future[Dialogue]] = deque()
        self._pool = ServerPool(self._urls, policy, self._key)
        with closing(self._pool):
            while True:
                for dialogue in islice(dialogues, SERVED_WINDOW * keys.concurrency - len(window)):
                    window.append(self._pool.submit(self._finish, dialogue, in_flight))
                if not window:
                    return
                while not wait([window[0]], STOP_CHECK_S).done:
                    self._check_stop()
                yield window.popleft().result()
                self._check_stop()

    async def _finish(self, dialogue: Dialogue, in_flight: asyncio.Semaphore) -> Dialogue:
        async with in_flight:
            while dialogue.question:
                dialogue.hear(await self._reply(dialogue.question, dialogue.source.origin))
        return dialogue

    async def _reply(self, question: Question, origin: str) -> dict | Unusable:
        """Returns the answer, or the reason why this conversation gets none.

        A conversation is blamed for a refusal only if the same server, with the same settings, answers another one.
        """
        try:
            server, reply = await self._ask(question, origin)
        except Unusable as refusal:  # We have refused the prompt ourselves, before any request.
            return refusal
        if not isinstance(reply, Unusable):
            return reply
        _, control = await self._ask(GREETING, origin, server)
        if isinstance(control, Unusable):
            raise UserError(
                f"{server.url} does not answer even a greeting: {control.reason}. {control.detail}\n"
                "Check the server, regenerate.model and regenerate.max_new_tokens; finished conversations are kept."
            )
        if question.tools:
            _, control = await self._ask(replace(GREETING, tools=[_TOOL]), origin, server)
            if isinstance(control, Unusable):
                raise UserError(
                    f"{server.url} answers no conversation that has tools, such as {origin}: {control}\n"
                    "Start vLLM with --enable-auto-tool-choice and --tool-call-parser, or SGLang with "
                    "--tool-call-parser; finished conversations are kept."
                )
        if keys_in(question.messages):
            _, control = await self._ask(self._greeting_with_an_image(), origin, server)
            if isinstance(control, Unusable):
                raise UserError(
                    f"{server.url} answers no conversation that has images, such as {origin}: {control}\n"
                    "Start it with a model that reads images, and without --language-model-only; finished "
                    "conversations are kept."
                )
        return reply

    def _greeting_with_an_image(self) -> Question:
        blank = io.BytesIO()
        Image.new("RGB", (64, 64)).save(blank, "PNG")
        key = ImageStore.of(self._settings).add(blank.getvalue())
        return Question([{"role": "user", "content": f"{MARK}{key} Say hello."}], None)

    async def _ask(
        self, question: Question, origin: str, only: PooledServer | None = None
    ) -> tuple[PooledServer, dict | Unusable]:
        """Asks with retries, and returns the server that replied and its answer."""

        async def attempt(server: PooledServer) -> tuple[PooledServer, dict | Unusable]:
            return server, await self._request(server, question)

        try:
            return await self._pool.ask(attempt, only)
        except OutOfTries as failure:
            if isinstance(failure.fault, EmptyAnswer):
                return failure.server, Unusable(EMPTY)
            raise NoAnswer(
                f"There was no answer for {origin} in {counted(failure.tries, 'try', 'tries')}. "
                f"The last try failed at {failure.server.url}: {failure.fault}"
            ) from None

    async def _request(self, server: PooledServer, question: Question) -> dict | Unusable:
        """Makes one try. Raises BadReply if another try may go better."""
        traits = self._traits[server.url]
        as_transformers = traits.is_transformers
        url, body = self._url_and_body(server, question, as_transformers)
        response = await self._pool.post(server, url, body)
        if response.status_code == 400 and "max_tokens" in body:
            response = await self._in_the_room_left(server, url, body) or response
        status = response.status_code
        if status == 200:
            return self._answer_in(response, question)
        if status == 422 and "Unexpected fields" in response.text and not as_transformers:
            traits.is_transformers = True
            return await self._request(server, question)

        lacks_completions = status == 404 and url != server.url
        # A parser in our own vLLM may fail on one answer. The greeting then shows whether the server still works.
        may_be_a_parser = status == 500 and self._ours and question.messages is not GREETING.messages
        if status in (400, 413, 422) or lacks_completions or may_be_a_parser:
            return Unusable(REFUSED, self._pool.describe(response))
        self._pool.raise_if_transient(response)
        remedy = "Check regenerate.url and regenerate.model"
        if status in (401, 403):
            remedy = f"Set {KEY_VARIABLE} to its key"
        raise UserError(f"{server.url} said: {self._pool.describe(response)}\n{remedy}.")

    def _url_and_body(self, server: PooledServer, question: Question, as_transformers: bool) -> tuple[str, dict]:
        body = request_body(question, self._settings, as_transformers)
        if self._ours:  # vLLM would miss the stop tokens that only config.json names.
            body["stop_token_ids"] = self._stop_tokens
        rendered = self._prompts.rendered(question)
        if rendered is not None:
            return _endpoint(server, "/completions"), as_completion(body, rendered, as_transformers)
        if self._ours:  # It has the limit already. Given one here, vLLM 0.32 refuses a prompt that leaves less room.
            del body["max_tokens"]
        if not as_transformers:
            body |= self._prompts.effort(question)
        return server.url, body

    def _answer_in(self, response: httpx.Response, question: Question) -> dict | Unusable:
        answer = read_reply(response.text)
        if answer is None:
            raise BadReply(f"the reply is not a chat completion: {self._pool.quoted(response.text)}")
        if isinstance(answer, Unusable):
            return answer
        return answer | self._prompts.ids_of(question, answer, response.json())

    async def _in_the_room_left(self, server: PooledServer, url: str, body: dict) -> httpx.Response | None:
        """Asks again for a prompt that leaves less room than max_tokens. Returns None if that was not the cause.

        A request for one token tells the prompt's length as the server counts it, whatever its template is.
        """
        traits = self._traits[server.url]
        traits.context = traits.context or await self._context(server, body["model"])
        if not traits.context:
            return None
        probe = await self._pool.post(server, url, body | {"max_tokens": 1})
        if not probe.is_success:
            return probe
        try:
            room = traits.context - probe.json()["usage"]["prompt_tokens"]
        except (ValueError, LookupError, TypeError):
            return None
        if room > body["max_tokens"]:
            return None
        response = await self._pool.post(server, url, body | {"max_tokens": room})
        if response.status_code == 400 and room > 1:  # Some servers keep the context's last place free.
            return await self._pool.post(server, url, body | {"max_tokens": room - 1})
        return response

    async def _context(self, server: PooledServer, model: str) -> int | None:
        """Returns the context length that vLLM and SGLang list. An adapter has that of its base, which comes first."""
        with suppress(httpx.RequestError, ValueError, LookupError, TypeError):
            response = await self._pool.get(_endpoint(server, "/models"), timeout=self._settings.regenerate.timeout_s)
            models = response.json()["data"]
            named = [each for each in models if each["id"] == model and each.get("max_model_len")]
            return int((named or models)[0]["max_model_len"])
        return None


def _endpoint(server: PooledServer, path: str) -> str:
    return server.url.removesuffix("/chat/completions") + path


def answer_through_vllm(
    settings: Settings,
    memory: GpuMemory | None,
    rank: int,
    has_tools: bool,
    check_stop: Callable[[], None],
    dialogues: Iterator[Dialogue],
    has_images: bool = False,
) -> Generator[Dialogue, None, None]:
    """Starts a vLLM server, answers the dialogues through it, and starts it again if it dies.

    `memory` is None on a CPU.
    """
    asked = settings.regenerate
    arguments = serve_arguments(settings, memory, has_tools, has_images)
    out = Path(str(asked.out)).expanduser()
    log_path = out.with_name(f".{out.name}.vllm{rank}.log")
    client = replace(settings, regenerate=replace(asked, model=None, concurrency=asked.vllm_concurrency, retries=1))
    unfinished: deque[Dialogue] = deque()  # A server that is started again gets these first.
    futile_starts = 0

    def fresh() -> Iterator[Dialogue]:
        for dialogue in dialogues:
            unfinished.append(dialogue)
            yield dialogue

    log.info(f"Each replica starts: vllm serve {shlex.join(arguments)}\nThe first one's log is {log_path}.")
    stamp = _weights_stamp(settings)
    for restarts in count():
        starting = vllm_server(
            arguments, log_path, asked.timeout_s, server_environment(asked), while_starting=check_stop
        )
        with ExitStack() as stack:
            try:
                url = stack.enter_context(starting)
            except UserError as error:
                if restarts or isinstance(error, Stopped):
                    raise
                raise DidNotStart(str(error)) from error
            servers = Servers(client, [f"{url}/v1/chat/completions"], check_stop=check_stop, ours=True)
            try:
                with closing(servers.answer(chain(list(unfinished), fresh()))) as finished:
                    for _ in finished:
                        futile_starts = 0
                        yield unfinished.popleft()
                return
            except NoAnswer as failure:
                futile_starts += 1
                if futile_starts == FUTILE_STARTS:
                    raise UserError(
                        f"The vLLM of rank {rank} failed {futile_starts} times in a row; finished conversations "
                        f"are kept. {failure.what}\n{last_words(log_path)}"
                    ) from None
                warn_from_any_rank(f"The vLLM of rank {rank} no longer answers, and is started again. {failure.what}")
        if _weights_stamp(settings) != stamp:
            raise UserError(
                f"The files of target.name={settings.target.name} have changed since vLLM first loaded them. Finished "
                "conversations are kept; the same command goes on if the target's content is the same."
            )


def _weights_stamp(settings: Settings) -> str:
    return stamp_of(weight_files(merged(settings.target)))


def serve_arguments(
    settings: Settings, memory: GpuMemory | None, has_tools: bool, has_images: bool = False
) -> list[str]:
    """Returns the arguments of `vllm serve`. The user's own come last, so that they override ours."""
    asked = settings.regenerate
    template = Template(load_tokenizer(settings.target), template_variables(settings.data))
    arguments = target_arguments(settings.target, on_cpu=memory is None)
    arguments += engine_arguments(settings, memory, has_images)
    # Training gives the template strings too, but for the parts by which it places images.
    arguments += ["--chat-template-content-format", "openai" if has_images else "string"]
    arguments += ["--seed", str(settings.seed)]
    arguments += ["--generation-config", "vllm"]
    arguments += ["--override-generation-config", json.dumps({"max_new_tokens": asked.max_new_tokens})]
    if parser := _reasoning_parser(template):
        arguments += ["--reasoning-parser", parser]
    if has_tools:
        if parser := _call_parser(str(template.tokenizer.chat_template), asked.vllm_args):
            arguments += ["--tool-call-parser", parser]
        arguments.append("--enable-auto-tool-choice")
    return [*arguments, *asked.vllm_args]


def reads_calls(settings: Settings) -> bool:
    """Says whether a parser for the target's tool calls is known, or named by the user."""
    try:
        _call_parser(str(load_tokenizer(settings.target).chat_template), settings.regenerate.vllm_args)
    except UserError:
        return False
    return True


def _reasoning_parser(template: Template) -> str | None:
    """The parsers of <think> take a whole answer without tags for reasoning, so they suit only a target that thinks."""
    source = str(template.tokenizer.chat_template)
    if "</think>" in template.habits.lead_in:  # Thinking is off.
        return None
    if parser := next((name for mark, name in _REASONING_PARSERS.items() if mark in source), None):
        return parser
    if "enable_thinking" in source and "think>" in source:
        return "qwen3"
    # Training reads a pair of tags in the text too.
    return "deepseek_r1" if "<think>" in template.habits.lead_in else None


def _call_parser(template: str, given: list[str]) -> str | None:
    parser = next((name for mark, name in _CALL_PARSERS.items() if mark in template), None)
    if parser is None and not last_value(given, "--tool-call-parser"):
        raise UserError(
            "The data has tools, and the target's chat template does not show which of vLLM's parsers reads its "
            "calls. Name it: 'regenerate.vllm_args=[\"--tool-call-parser=NAME\"]'."
        )
    return parser
