"""A real vLLM behind regenerate.url answers awkward prompts as the local engine does."""

from contextlib import closing

import pytest
from real_vllm import ARGUMENTS, ENVIRONMENT, FLOAT32, FOR_FLOAT32, use
from regenerating import answer_file
from tiny import make_target, read_jsonl, write_jsonl

from dflash_ddp.engines.client import RetryPolicy, ServerPool
from dflash_ddp.engines.launcher import vllm_server

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]
RENDERED = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def ids_in(answers):
    return [row["dflash_generated"][0]["token_ids"] for row in read_jsonl(answers)]


def counters_of(root):
    with closing(ServerPool([root], RetryPolicy("regenerate", retries=0, timeout_s=600))) as pool:
        return pool.submit(pool.token_counters, root, 150).result()


def test_rendered_and_long_prompts_get_the_local_engines_ids_and_progress_can_be_seen(tmp_path, monkeypatch):
    use(monkeypatch, ENVIRONMENT | FOR_FLOAT32)
    target = make_target(tmp_path / "target", "llama", num_hidden_layers=2, max_position_embeddings=128)
    texts = ["Name a fish.", RENDERED.format("Name a bird."), "wide " * 20, RENDERED.format("wide " * 20)]
    prompts = write_jsonl(tmp_path / "in.jsonl", [{"prompt": each} for each in texts])
    answer_file(prompts, tmp_path / "local.jsonl", target, engine="transformers", max_new_tokens=24)
    expected = ids_in(tmp_path / "local.jsonl")
    assert [len(each) < 24 for each in expected] == [False, False, True, True]

    with vllm_server([str(target), *ARGUMENTS, *FLOAT32], tmp_path / "vllm.log", 600) as url:
        before = counters_of(url)
        answer_file(prompts, tmp_path / "served.jsonl", target, url=url, max_new_tokens=24)
        assert before and counters_of(url) != before
    assert ids_in(tmp_path / "served.jsonl") == expected
