"""The arguments of the vLLM servers that we start. tests/e2e starts them."""

from itertools import pairwise

import pytest
import torch
from chat_templates import tokenizer_of

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation import own_server


@pytest.fixture
def parsers(monkeypatch):
    def of(family, has_tools=False, thinking=None, vllm_args=()):
        monkeypatch.setattr(own_server, "load_tokenizer", lambda _: tokenizer_of(family))
        settings = Settings()
        settings.data.thinking, settings.regenerate.vllm_args = thinking, list(vllm_args)
        words = own_server.serve_arguments(settings, torch.device("cpu"), has_tools)
        assert ("--enable-auto-tool-choice" in words) == has_tools
        following = dict(pairwise(words))
        return following.get("--reasoning-parser"), following.get("--tool-call-parser")

    return of


def test_a_reasoning_parser_is_only_for_a_target_that_thinks(parsers):
    assert parsers("qwen") == parsers("qwen_opens") == ("qwen3", None)
    assert parsers("inline") == ("deepseek_r1", None)
    assert parsers("qwen", thinking=False) == parsers("plain") == (None, None)


def test_a_parser_of_calls_is_only_for_data_with_tools_and_is_never_guessed(parsers):
    assert parsers("qwen", has_tools=True) == ("qwen3", "hermes")
    with pytest.raises(UserError, match="--tool-call-parser=NAME"):
        parsers("plain", has_tools=True)
    assert parsers("plain", has_tools=True, vllm_args=["--tool-call-parser=mine"]) == (None, None)
