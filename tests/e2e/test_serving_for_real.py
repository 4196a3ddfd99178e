"""Each kind of drafter in vLLM and in llama.cpp, started by the commands that we print."""

import json
import os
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
from chatter import assert_counts_as_we_do, counting_every_token, evaluate, make_chatterer, overfit, printed, vllm
from drafters import KINDS, make_spec
from families import edit_config
from real_vllm import ENVIRONMENT, FOR_DRAFTING, use
from tiny import ROOT, read_jsonl, write_jsonl

from dflash_ddp.core.files import write_json
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.engines.serving import Deployment, serving_commands

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]
LLAMA_CPP = ROOT / ".llama.cpp"
VLLM_PARSER = """
import json
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
print(json.dumps(vars(make_arg_parser(FlexibleArgumentParser()).parse_args()), default=str))
"""
DRAFTERS = {
    "dflash": ("drafter.causal=false", "drafter.full_layers=0", "regenerate.temperature=0", "train.steps=50"),
    "dflash, mixed": ("drafter.full_layers=1",),  # as the 27B recipe: a causal sliding layer, and a full one
    "yarn": ("drafter.causal=false", "drafter.yarn_factor=64", "regenerate.temperature=0", "train.steps=90"),
    "dflash2": ("drafter.kind=dflash2", "drafter.causal=false", "drafter.full_layers=0"),
    "dspark": (
        "drafter.kind=dspark",
        "train.loss=dspark",
        "train.steps=130",
        "drafter.causal=true",
        "drafter.full_layers=1",
    ),
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    use(monkeypatch, ENVIRONMENT | FOR_DRAFTING)
    monkeypatch.setenv("PATH", str(LLAMA_CPP / "build/bin"), prepend=os.pathsep)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_chatterer(tmp_path_factory.mktemp("served") / "chatter", "llama", hidden_size=288)


@pytest.fixture(scope="module")
def overfitted(target):
    """By name, a run whose drafter has been trained on the very prompts that it is asked."""
    with counting_every_token():
        yield cache(lambda name: overfit(target, re.sub(r"\W+", "_", name), *DRAFTERS[name]))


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
    assert sampled.interval[0] > 1.25  # So a server that keeps no drafts fails. Other draws move this by a tenth.


def test_vllm_is_timed_with_fewer_drafts_and_with_none_and_another_drafter_is_noticed(overfitted, tmp_path):
    run, other = (shutil.copytree(overfitted(name), tmp_path / name) for name in ("dflash", "dflash2"))
    (command,) = printed((run / "train.log").read_text(), "vLLM")
    words = shlex.split(command.replace('"num_speculative_tokens": 7', '"num_speculative_tokens": 4'))
    with vllm(words, tmp_path / "vllm.log") as url:
        assert_counts_as_we_do(evaluate(run, f"evaluate.url={url}"), 4)
        assert "of ours" in evaluate(other, f"evaluate.url={url}").served["mismatch"]
    with vllm(words[:3] + words[5:], tmp_path / "vllm.log") as url:
        found = evaluate(run, f"evaluate.baseline_url={url}")
    assert [(each["engine"], each["concurrency"], each["drafts"]) for each in found.speedups] == [("vLLM", 4, 4)]


@pytest.fixture
def for_a_large_target(tmp_path):
    export = ExportDir(tmp_path)
    write_json(export.config, serving_config(make_spec(**KINDS["dflash2"])))
    write_json(export.provenance, {"revision": "abc", "thinking": False, "hybrid": True})
    return serving_commands(export, Deployment("a/b", "D", 16384, True, gpus=2, remote_code=True, sampled=True))


def test_vllm_knows_the_arguments_for_a_large_target(for_a_large_target):
    variables = {"enable_thinking": False}
    words = shlex.split(for_a_large_target["vLLM"].commands[0])[2:]
    parsed = subprocess.run(["python", "-c", VLLM_PARSER, *words], capture_output=True, text=True, check=True).stdout
    expected = dict(
        max_model_len=16384, tensor_parallel_size=2, trust_remote_code=True, revision="abc", max_num_seqs=64
    )
    assert (
        json.loads(parsed.splitlines()[-1]).items() >= (expected | {"default_chat_template_kwargs": variables}).items()
    )


@pytest.mark.llama_cpp
def test_llama_cpp_knows_the_arguments_for_a_large_target(for_a_large_target, tmp_path):
    command = for_a_large_target["llama.cpp"].commands[-1]
    refused = subprocess.run(f"{command} --port 0", shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert "loading model './b.gguf'" in refused.stderr  # It has read its arguments, and lacks only the files.


@contextmanager
def llama_server(command, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command += " -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 -fa off"  # So that no near-tie flips.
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
        done = subprocess.run(f"{line} --outtype f32", shell=True, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return command


@pytest.mark.llama_cpp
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


def printed_vllm(run, folder):
    (command,) = printed((run / "train.log").read_text(), "vLLM")
    return vllm(shlex.split(command), folder / "vllm.log")


def printed_llama_cpp(run, folder):
    return llama_server(converted(run, folder), folder)


@pytest.mark.parametrize("engine", [printed_vllm, pytest.param(printed_llama_cpp, marks=pytest.mark.llama_cpp)])
def test_an_engine_counts_as_we_do_with_yarn_past_its_original_length(engine, overfitted, tmp_path):
    run = shutil.copytree(overfitted("yarn"), tmp_path / "run")
    with engine(run, tmp_path) as url:
        assert_counts_as_we_do(found := evaluate(run, f"evaluate.url={url}"), 7)
    edit_config(run / "drafter", rope_scaling=None, rope_parameters=None)
    print(f"without its YaRN: {(plain := evaluate(run).acceptance_length):.3f}")
    assert plain < 0.95 * found.acceptance_length


@pytest.mark.llama_cpp
def test_llama_cpp_counts_as_we_do_on_many_answers_at_temperature_1(overfitted, target, tmp_path):
    """Chance moves the two apart by about 1%."""
    run = shutil.copytree(overfitted("dflash2"), tmp_path / "run")
    many = write_jsonl(tmp_path / "many.jsonl", read_jsonl(target.with_name("1.jsonl")) * 50)
    keys = f"evaluate.path={many}", "evaluate.prompts=600", "evaluate.temperature=1", "evaluate.drafts=[]"
    with llama_server(converted(run, tmp_path), tmp_path) as url:
        found = evaluate(run, *keys, f"evaluate.url={url}")
    print(f"temperature 1: ours {found.acceptance_length:.3f} in {found.interval}; {found.served}")
    assert found.served["acceptance_length"] == pytest.approx(found.acceptance_length, rel=0.04)


@pytest.mark.llama_cpp
def test_llama_cpp_does_serve_causal_sliding_layers_worse_as_we_warn(overfitted, tmp_path):
    run = shutil.copytree(overfitted("dflash, mixed"), tmp_path / "run")
    assert "Warning: llama.cpp lets every layer see the whole block" in (run / "train.log").read_text()
    with llama_server(converted(run, tmp_path), tmp_path) as url:
        found = evaluate(run, f"evaluate.url={url}")
    print(f"ours {found.acceptance_length:.3f}; {found.served}")
    assert found.served["acceptance_length"] < 0.98 * found.acceptance_length
