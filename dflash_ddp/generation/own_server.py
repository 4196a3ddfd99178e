"""Answers from a vLLM server that one replica starts, starts again if it dies, and stops."""

import json
import shlex
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.console import log, warn_from_any_rank
from dflash_ddp.core.errors import Stopped, UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.templates.chat_template import Template, template_variables
from dflash_ddp.engines.vllm_arguments import last_value
from dflash_ddp.engines.vllm_process import last_words, target_arguments, vllm_server
from dflash_ddp.generation.server_sizing import GpuMemory, engine_arguments
from dflash_ddp.generation.servers import NoAnswer, Servers
from dflash_ddp.generation.turns import Dialogue
from dflash_ddp.target.checkpoint_files import stamp_of, weight_files
from dflash_ddp.target.loading import merged

FUTILE_STARTS = 3  # in a row, each without one finished conversation

# vLLM's parsers of calls and of reasoning, by a mark in the chat template. The first that fits is taken.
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


class DidNotStart(UserError):
    """The first start failed, before any dialogue was read."""


def answer_through_vllm(
    settings: Settings,
    memory: GpuMemory | None,
    rank: int,
    has_tools: bool,
    check_stop: Callable[[], None],
    dialogues: Iterator[Dialogue],
) -> Generator[Dialogue, None, None]:
    """`memory` is None on a CPU."""
    asked, arguments = settings.regenerate, serve_arguments(settings, memory, has_tools)
    out = Path(str(asked.out)).expanduser()
    log_path = out.with_name(f".{out.name}.vllm{rank}.log")
    client = replace(settings, regenerate=replace(asked, model=None, concurrency=asked.vllm_concurrency, retries=1))
    unfinished, futile = deque[Dialogue](), 0

    def fresh() -> Iterator[Dialogue]:
        for dialogue in dialogues:
            unfinished.append(dialogue)
            yield dialogue

    log.info(f"Each replica starts: vllm serve {shlex.join(arguments)}\nThe first one's log is {log_path}.")
    stamp = _stamp(settings)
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
            servers = Servers(client, [f"{url}/v1/chat/completions"], {}, check_stop, ours=True)
            try:
                with closing(servers.answer(chain(list(unfinished), fresh()))) as finished:
                    for _ in finished:
                        futile = 0
                        yield unfinished.popleft()
                return
            except NoAnswer as failure:
                if (futile := futile + 1) == FUTILE_STARTS:
                    raise UserError(
                        f"The vLLM of rank {rank} failed {futile} times in a row; finished conversations are kept. "
                        f"{failure.what}\n{last_words(log_path)}"
                    ) from None
                warn_from_any_rank(f"The vLLM of rank {rank} no longer answers, and is started again. {failure.what}")
        if _stamp(settings) != stamp:
            raise UserError(
                f"The files of target.name={settings.target.name} have changed since vLLM first loaded them. Finished "
                "conversations are kept; the same command goes on if the target's content is the same."
            )


def server_environment(asked: RegenerateSettings) -> dict[str, str]:
    """FlashInfer's sampler is compiled at the first start, and only top-k and top-p sampling would use it."""
    if asked.temperature and (asked.top_k or asked.top_p < 1):
        return {}
    return {"VLLM_USE_FLASHINFER_SAMPLER": "0"}


def _stamp(settings: Settings) -> str:
    return stamp_of(weight_files(merged(settings.target)))


def serve_arguments(settings: Settings, memory: GpuMemory | None, has_tools: bool) -> list[str]:
    target, asked = settings.target, settings.regenerate
    template = Template(load_tokenizer(target), template_variables(settings.data))
    options = {
        "--chat-template-content-format": "string",  # as training renders it
        "--seed": str(settings.seed),
        "--generation-config": "vllm",
        "--override-generation-config": json.dumps({"max_new_tokens": asked.max_new_tokens}),
        "--reasoning-parser": _reasoning_parser(template),
        "--tool-call-parser": _call_parser(str(template.tokenizer.chat_template), asked.vllm_args)
        if has_tools
        else None,
    }
    return [
        *target_arguments(target, memory is None),
        *engine_arguments(settings, memory),
        *(word for name, value in options.items() if value for word in (name, value)),
        *["--enable-auto-tool-choice"] * has_tools,
        *asked.vllm_args,
    ]


def reads_calls(settings: Settings) -> bool:
    """Whether a parser for the target's calls is known, or named by the user."""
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
