"""Each kind of drafter in vLLM's CPU build and in llama.cpp, started by the commands that we print."""

import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import httpx
import pytest
import torch
from harness import SMALL, train_here
from tiny import ROOT, SPECIAL, TEMPLATE, make_target, write_jsonl
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from vllm_cpu import ARGUMENTS, ENVIRONMENT

from dflash_ddp import api
from dflash_ddp.engines.vllm_process import vllm_server

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]
LLAMA_CPP = ROOT / ".llama.cpp"
WORDS = ["tide", "harbour", "keel", "gull", "anchor", "mast", "reef", "compass", "sail", "north", "wave", "lantern"]
WINDOW, ANSWER = 12, 96
DRAFTERS = {
    "dflash": ("drafter.causal=false", "drafter.full_layers=0"),
    "dflash, mixed": ("drafter.full_layers=1",),  # as the 27B recipe: a causal sliding layer, and a full one
    "dflash2": ("drafter.kind=dflash2", "drafter.causal=false", "drafter.full_layers=0"),
    "dspark": ("drafter.kind=dspark", "train.loss=dspark", "drafter.causal=true", "drafter.full_layers=1"),
}


@pytest.fixture(autouse=True)
def cpu_builds(monkeypatch):
    for name, value in (ENVIRONMENT | {"TRITON_INTERPRET": "1", "OPENAI_API_KEY": "a-key"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(LLAMA_CPP / "build/bin"), prepend=os.pathsep)


def chatter(draw, words):
    """Each word follows from the two before it, three times in four."""
    said = draw.sample(range(len(WORDS)), 2)
    while len(said) < words:
        said.append((said[-1] + said[-2] + 1) % len(WORDS) if draw.random() < 0.75 else draw.randrange(len(WORDS)))
    return [WORDS[each] for each in said]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """It has learnt to go on with such chatter. Its tokenizer is of the one sort that llama.cpp converts unseen."""
    folder = tmp_path_factory.mktemp("served") / "chatter"
    make_target(folder, "llama", num_hidden_layers=4, hidden_size=288, vocab_size=260, initializer_range=0.02)
    symbols = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(symbols)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)
    model, draw = AutoModelForCausalLM.from_pretrained(folder), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(250):
        chats = [
            [{"role": "user", "content": " ".join(words[:3])}, {"role": "assistant", "content": " ".join(words[3:])}]
            for words in (chatter(draw, 40) for _ in range(4))
        ]
        ids = torch.tensor([each[:144] for each in tokenizer.apply_chat_template(chats, return_dict=False)])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def overfitted(target):
    """By name, a run whose drafter has been trained on the target's answers to the very prompts that it is asked."""
    draw = random.Random(1)
    prompts = write_jsonl(
        target.with_name("prompts.jsonl"), [{"prompt": " ".join(chatter(draw, 3))} for _ in range(16)]
    )
    keys = *SMALL, f"target.name={target}", f"data.path={prompts}", "data.holdout=0", "data.row_tokens=320"
    keys += "data.max_length=160", f"regenerate.max_new_tokens={ANSWER}", "drafter.block_size=8", "train.steps=60"
    keys += f"drafter.sliding_window={WINDOW}", "train.anchors_per_row=64", "train.rows_per_step=1", "train.lr=1.5e-3"
    keys += f"evaluate.path={prompts}", "evaluate.prompts=16", f"evaluate.max_new_tokens={ANSWER}", "evaluate.decoded=1"
    keys += ("drafter.target_layer_ids=[0,2]",)
    return cache(lambda name: train_here(target.with_name(re.sub(r"\W+", "_", name)), *keys, *DRAFTERS[name]))


def evaluate(run, *keys):
    return api.evaluate(
        api.load_settings(f"output_dir={run}", "evaluate.concurrency=[4]", "evaluate.requests_per_client=1", *keys)
    )


def printed(output, engine):
    """The last commands that were printed for it."""
    return re.findall(rf"Serve it with {engine}\..*\n((?:  .*\n)+)", output)[-1].strip().split("\n  ")


def assert_counts_as_we_do(found, drafts):
    ours = next(each["acceptance_length"] for each in found.by_drafts if each["drafts"] == drafts)
    print(f"ours {ours:.3f}; {found.served}; same answers {found.servers[-1]['same_answers']:.0%}")
    assert (found.served["drafts"], found.served["mismatch"]) == (drafts, None)
    assert found.served["acceptance_length"] == pytest.approx(ours, rel=0.02)
    assert 2 < ours < drafts + 0.7 and found.longest > 4 * WINDOW  # A perfect drafter would hide a small fault.


@contextmanager
def vllm(words, log):
    assert words[:2] == ["vllm", "serve"]
    with vllm_server([*words[2:], "--dtype=float32", *ARGUMENTS], log, patience_s=600, key="a-key") as server:
        yield server.url


@pytest.mark.parametrize("name", ["dflash, mixed", "dflash2", "dspark"])
def test_vllm_counts_as_we_do_greedily_and_at_temperature_1(name, overfitted, tmp_path, capsys):
    run = shutil.copytree(overfitted(name), tmp_path / "run")
    sampled = evaluate(run, "evaluate.temperature=1")
    (command,) = printed(capsys.readouterr().out, "vLLM")
    with vllm(shlex.split(command), tmp_path / "vllm.log") as url:
        assert_counts_as_we_do(evaluate(run, f"evaluate.url={url}", "evaluate.concurrency=[4]"), 7 + (name == "dspark"))
        served = evaluate(run, f"evaluate.url={url}", "evaluate.temperature=1").served
    print(f"temperature 1: ours {sampled.acceptance_length:.3f} in {sampled.interval}; {served}")
    assert sampled.interval[0] < served["acceptance_length"] < sampled.interval[1] and not served["mismatch"]
    assert sampled.interval[0] > 1.5 and sampled.interval[1] < 1.25 * sampled.interval[0]


def test_vllm_is_timed_with_fewer_drafts_and_with_none_and_another_drafter_is_noticed(overfitted, tmp_path):
    run, other = (shutil.copytree(overfitted(name), tmp_path / name) for name in ("dflash", "dspark"))
    (command,) = printed((run / "train.log").read_text(), "vLLM")
    words = shlex.split(command.replace('"num_speculative_tokens": 7', '"num_speculative_tokens": 4'))
    with vllm(words, tmp_path / "vllm.log") as url:
        assert_counts_as_we_do(evaluate(run, f"evaluate.url={url}"), 4)
        assert "of ours" in evaluate(other, f"evaluate.url={url}").served["mismatch"]
    with vllm(words[:3] + words[5:], tmp_path / "vllm.log") as url:
        found = evaluate(run, f"evaluate.baseline_url={url}")
    assert [(each["engine"], each["concurrency"], each["drafts"]) for each in found.speedups] == [("vLLM", 4, 4)]


@contextmanager
def llama_server(command, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words, log = [*shlex.split(command), "--host", "127.0.0.1", "--port", str(port), "-t", "1"], folder / "server.log"
    with log.open("w") as file, subprocess.Popen(words, cwd=folder, stdout=file, stderr=file) as process:
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def converted(run, folder):
    """Runs the printed commands in a stand-in for the source folder. Returns the last, which starts the server."""
    for name in ("convert_hf_to_gguf.py", "gguf-py"):
        (folder / name).symlink_to(LLAMA_CPP / name)
    *conversions, command = printed((run / "train.log").read_text(), "llama.cpp")
    for line in conversions:
        done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return command


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
def test_llama_cpp_counts_as_we_do_with_all_drafts_and_with_three(name, overfitted, tmp_path):
    run, drafts = shutil.copytree(overfitted(name), tmp_path / "run"), 7 + (name == "dspark")
    assert "llama.cpp lets" not in (run / "train.log").read_text()
    command = converted(run, tmp_path)
    for count in (drafts, 3):
        with llama_server(command.replace(f"n-max {drafts}", f"n-max {count}"), tmp_path) as url:
            assert_counts_as_we_do(evaluate(run, f"evaluate.url={url}"), count)
    with llama_server(re.sub(r"-md .* --spec-draft-n-max \d+", "", command), tmp_path) as url:
        found = evaluate(run, f"evaluate.baseline_url={url}")
    assert {each["drafts"] for each in found.speedups} == {3, drafts} and len(found.recommended) == 1


def test_llama_cpp_does_serve_causal_sliding_layers_worse_as_we_warn(overfitted, tmp_path):
    run = shutil.copytree(overfitted("dflash, mixed"), tmp_path / "run")
    assert "Warning: llama.cpp lets every layer see the whole block" in (run / "train.log").read_text()
    with llama_server(converted(run, tmp_path), tmp_path) as url:
        found = evaluate(run, f"evaluate.url={url}")
    print(f"ours {found.acceptance_length:.3f}; {found.served}")
    assert found.served["acceptance_length"] < 0.98 * found.acceptance_length
