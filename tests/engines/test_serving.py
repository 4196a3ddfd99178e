"""The commands that serve an export."""

import json
import shlex

import pytest
from drafters import KINDS, make_spec
from harness import settings_from
from transformers import AutoConfig

from dflash_ddp.core.files import write_json
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.engines.serving import Deployment, serving_commands
from dflash_ddp.reporting.advice import instructions_here
from dflash_ddp.target.identity import TargetIdentity


def commands_for(folder, spec, **deployment):
    write_json(folder / "config.json", serving_config(spec))
    return serving_commands(ExportDir(folder), Deployment("/a $(b)", "D", 99, **deployment))


@pytest.mark.parametrize(
    ("kind", "vllm", "sglang"),
    [
        ("dflash2", ("dflash", 3), "DFLASH --speculative-draft-model-path D --speculative-num-draft-tokens 4"),
        ("dspark", ("dspark", 4), "DSPARK --speculative-draft-model-path D --speculative-dspark-block-size 4"),
    ],
)
def test_each_engine_is_told_the_block_in_its_own_terms(kind, vllm, sglang, tmp_path):
    found = commands_for(tmp_path, make_spec(**KINDS[kind]))
    told = json.loads(shlex.split(found["vLLM"].commands[0])[4])
    assert (told["method"], told["num_speculative_tokens"]) == vllm and len(told) == 3
    assert found["SGLang"].commands == [
        f"python -m sglang.launch_server --model-path '/a $(b)' --speculative-algorithm {sglang} --context-length 99"
        " --sampling-defaults openai"
    ]
    assert (
        f"-m './a $(b).gguf' -md './a $(b)-drafter.gguf' --spec-type draft-{kind} --spec-draft-n-max {vllm[1]} "
        in found["llama.cpp"].commands[-1]
    )


@pytest.mark.parametrize(("model_type", "drafts"), [("qwen3_5_text", 3), ("qwen3_5_moe", 7), ("qwen3_next", 7)])
def test_vllms_advice_for_a_busy_server_is_given_only_where_it_applies(model_type, drafts, tmp_path):
    write_json(ExportDir(tmp_path).provenance, {"hybrid": True, "model_type": model_type})
    notes = " ".join(commands_for(tmp_path, make_spec(block_size=8), drafts={"vLLM": drafts})["vLLM"].notes)
    assert ("with 3 drafts too" in notes) == (drafts == 7)
    assert ("--use-replayssm" in notes) == (model_type != "qwen3_next")  # vLLM refuses it for that family.


def test_the_27b_recipes_command_has_all_that_the_run_knows(tmp_path):
    keys = "recipe=qwen3_6_27b", "target.gpus=2", "target.trust_remote_code=true", "evaluate.temperature=0.7"
    settings = settings_from(*keys, f"output_dir={tmp_path}")
    export = settings.run_dir.export
    write_json(
        export.config, serving_config(make_spec(windows=[2048] * 4 + [None], max_positions=262144, block_size=16))
    )
    write_json(
        export.provenance, {"target": settings.target.name, "revision": "abc", "thinking": False, "hybrid": True}
    )
    found = instructions_here(settings)
    words = shlex.split(found["vLLM"].commands[0])
    assert json.loads(words[4])["draft_sample_method"] == "probabilistic"
    assert "V2 model runner" in " ".join(found["vLLM"].notes)
    assert words[5:] == [
        *("--revision", "abc", "--max-model-len", "16384", "--tensor-parallel-size", "2", "--trust-remote-code"),
        *("--default-chat-template-kwargs", '{"enable_thinking": false}', "--max-num-seqs", "64"),
        *("--generation-config", "vllm"),
        *("--override-generation-config", '{"temperature": 0.7, "top_p": 1.0, "top_k": 0}'),
    ]
    assert "--context-length 16384 --tp-size 2 --trust-remote-code" in found["SGLang"].commands[0]
    assert found["llama.cpp"].commands[:2] == [
        "hf download Qwen/Qwen3.6-27B --revision abc --local-dir ./Qwen3.6-27B",
        "python convert_hf_to_gguf.py ./Qwen3.6-27B --outfile ./Qwen3.6-27B.gguf",
    ]


@pytest.mark.parametrize(
    ("family", "hybrid"), [("qwen3_5", True), ("qwen3_next", True), ("nemotron_h", True), ("qwen3", False)]
)
def test_a_hybrid_is_known_by_its_config(family, hybrid):
    assert TargetIdentity(None, AutoConfig.for_model(family).to_dict(), {}, "", "").is_hybrid == hybrid


@pytest.mark.parametrize(
    ("spec", "deployment", "engine", "warning"),
    [
        (dict(windows=[6, None]), {}, "llama.cpp", "sliding layers are causal"),
        (dict(windows=[6, 6]), {}, "llama.cpp", "sliding layers are causal"),
        (dict(windows=[6, None], causal=True), {}, "llama.cpp", None),
        (dict(windows=[None]), {}, "llama.cpp", None),
        (dict(windows=[None]), dict(sampled=True), "llama.cpp", "drafts greedily"),
        (KINDS["dflash2"] | dict(causal=False), {}, "llama.cpp", "narrower than 272"),
        (KINDS["dflash2"] | dict(causal=False, hidden_size=272), dict(sampled=True), "llama.cpp", None),
        ({}, dict(gpus=3), "vLLM", "do not divide among 3 GPUs"),
        ({}, dict(gpus=4), "vLLM", None),
    ],
)
def test_settings_that_an_engine_would_serve_wrongly_get_a_warning(spec, deployment, engine, warning, tmp_path):
    warnings = commands_for(tmp_path, make_spec(**spec), **deployment)[engine].warnings
    assert [warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [({"attention_bias": True}, "biases"), ({"rope_parameters": {"rope_type": "llama3"}}, "RoPE")],
)
def test_what_llama_cpp_lacks_of_another_trainers_drafter_gets_a_warning(changes, warning, tmp_path):
    write_json(tmp_path / "config.json", serving_config(make_spec(windows=[None])) | changes)
    (found,) = serving_commands(ExportDir(tmp_path), Deployment("T", "D", 99))["llama.cpp"].warnings
    assert warning in found
