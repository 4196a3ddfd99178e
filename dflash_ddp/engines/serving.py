"""The commands that serve an export, and what to know of each engine."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.core.files import read_json
from dflash_ddp.core.run_dir import ExportDir

# vLLM does not start unless its cache holds a recurrent state for each request that it may run, 1,024 by default.
HYBRID_REQUESTS = 64
# llama.cpp's default. Each gets a KV cache of its own, since in a shared one fewer drafts are accepted.
LLAMA_REQUESTS = 4
# By the cost of a round in docs/benchmarks.md: from this many requests on, each further draft slows a round markedly.
BUSY_REQUESTS, FEW_DRAFTS = 32, 3
ONE_STATE = "--use-replayssm"  # Without it, each request to a Qwen hybrid holds a recurrent state for each draft.


class Sampling(NamedTuple):
    """How the drafter was measured, which is with no penalty and no min-p."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token


@dataclass(frozen=True)
class Deployment:
    target: str  # a hub name or a folder
    drafter: str
    context: int  # the longest request, in tokens
    on_hub: bool = False  # whether `target` is a hub name
    gpus: int = 1
    remote_code: bool = False
    sampled: bool = False  # whether requests have a temperature
    drafts: dict[str, int] = field(default_factory=dict)  # by engine, where fewer than the whole block's were faster
    sampling: Sampling = field(default_factory=Sampling)  # for requests that name none


class Instructions(NamedTuple):
    commands: list[str]  # for a shell, the server's last
    notes: list[str]
    warnings: list[str]


def kind_of(config: dict[str, Any]) -> str:
    """Of the drafter with this config.json."""
    if "markov_rank" in config:
        return "dspark"
    return "dflash2" if "selector_rank" in config["dflash_config"] else "dflash"


def serving_commands(export: ExportDir, deployment: Deployment) -> dict[str, Instructions]:
    """By engine."""
    config, made = read_json(export.config), read_json(export.provenance)
    whole = config["block_size"] - (not config.get("sample_from_anchor"))
    thinking = {} if made.get("thinking") is None else {"enable_thinking": made["thinking"]}
    variables = thinking | made.get("template_kwargs", {})
    kind = kind_of(config)
    revision = ["--revision", made["revision"]] if made.get("revision") and deployment.on_hub else []
    template = [json.dumps(variables)] if variables else []
    return {
        engine: write(_Served(deployment, config, kind, deployment.drafts.get(engine, whole), revision, template, made))
        for engine, write in (("vLLM", _vllm), ("SGLang", _sglang), ("llama.cpp", _llama_cpp))
    }


class _Served(NamedTuple):
    deployment: Deployment
    config: dict[str, Any]  # the drafter's
    kind: str
    drafts: int
    revision: list[str]  # as arguments
    template: list[str]  # its variables as JSON, if it has any
    made: dict[str, Any]  # the export's provenance

    @property
    def method(self) -> str:
        return "dspark" if self.kind == "dspark" else "dflash"

    def shared_arguments(self, context: str, gpus: str) -> list[str]:
        """Of vLLM and SGLang, which differ in two names."""
        words = [*self.revision, context, str(self.deployment.context)]
        words += [gpus, str(self.deployment.gpus)] * (self.deployment.gpus > 1)
        words += ["--trust-remote-code"] * self.deployment.remote_code
        return words + ["--default-chat-template-kwargs", *self.template] * bool(self.template)

    def split_warnings(self) -> list[str]:
        gpus = self.deployment.gpus
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        if heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0):
            return []
        return [
            f"The drafter's {heads} heads and {kv_heads} KV heads do not divide among {gpus} GPUs; use another number."
        ]


def _vllm(served: _Served) -> Instructions:
    given = served.deployment
    speculation = {"method": served.method, "model": given.drafter, "num_speculative_tokens": served.drafts}
    speculation |= {"draft_sample_method": "probabilistic"} if given.sampled else {}
    words = ["vllm", "serve", given.target, "--speculative-config", json.dumps(speculation)]
    words += served.shared_arguments("--max-model-len", "--tensor-parallel-size")
    words += ["--max-num-seqs", str(HYBRID_REQUESTS)] * served.made.get("hybrid", False)
    # vLLM still takes the stop tokens from generation_config.json.
    words += ["--generation-config", "vllm", "--override-generation-config", json.dumps(given.sampling._asdict())]
    needs_v2 = served.kind != "dflash" or len(set(served.config["layer_types"])) > 1
    notes = ["It needs the V2 model runner, which is the default: do not set VLLM_USE_V2_MODEL_RUNNER=0."] * needs_v2
    if served.kind == "dflash2":
        notes.append("Run vllm download-kernels once, or its first start may compile a top-k kernel for 20 minutes.")
    if served.drafts > FEW_DRAFTS:
        notes.append(f"For {BUSY_REQUESTS} or more requests at once, time it with {FEW_DRAFTS} drafts too.")
    if (served.made.get("model_type") or "").startswith("qwen3_5"):
        notes.append(f"In vLLM 0.36, adding {ONE_STATE} makes rounds cheaper, and lets more requests run at once.")
    return Instructions([shlex.join(words)], notes, served.split_warnings())


def _sglang(served: _Served) -> Instructions:
    """It counts a DFlash block's slots, but DSpark's drafts."""
    words = ["python", "-m", "sglang.launch_server", "--model-path", served.deployment.target]
    words += [
        "--speculative-algorithm",
        served.method.upper(),
        "--speculative-draft-model-path",
        served.deployment.drafter,
    ]
    if served.kind == "dspark":
        words += ["--speculative-dspark-block-size", str(served.drafts)]
    else:
        words += ["--speculative-num-draft-tokens", str(served.drafts + 1)]
    words += served.shared_arguments("--context-length", "--tp-size")
    words += ["--sampling-defaults", "openai"]  # Its chat endpoint ignores --preferred-sampling-params.
    sampling = served.deployment.sampling
    asked = ", ".join(f"{name}={value:g}" for name, value in sampling._asdict().items() if name != "top_k" or value)
    note = f"It has no argument for the default temperature, so send {asked} with each request."
    return Instructions([shlex.join(words)], [note] * (sampling != Sampling(temperature=1)), served.split_warnings())


def _llama_cpp(served: _Served) -> Instructions:
    given, config, convert = served.deployment, served.config, ["python", "convert_hf_to_gguf.py"]
    name = f"./{Path(given.target).name}"
    folder, target, drafter = name if given.on_hub else given.target, f"{name}.gguf", f"{name}-drafter.gguf"
    server = ["llama-server", "-m", target, "-md", drafter, "--spec-type", f"draft-{served.kind}"]
    server += ["--spec-draft-n-max", str(served.drafts), "--metrics"]
    server += ["-np", str(LLAMA_REQUESTS), "--no-kv-unified", "-c", str(LLAMA_REQUESTS * given.context)]
    server += ["--spec-draft-sampling", "probabilistic"] * (given.sampled and served.kind == "dflash2")
    server += ["--chat-template-kwargs", *served.template] * bool(served.template)
    # Whatever is left out here comes from generation_config.json, through the converted file, or from llama.cpp itself.
    server += ["--samplers", "penalties;temperature;top_k;top_p;min_p", "--temp", f"{given.sampling.temperature:g}"]
    server += ["--top-p", f"{given.sampling.top_p:g}", "--top-k", str(given.sampling.top_k)]
    server += ["--min-p", "0", "--repeat-penalty", "1", "--mirostat", "0"]
    commands = [["hf", "download", given.target, *served.revision, "--local-dir", folder]] * given.on_hub
    commands += [[*convert, folder, "--outfile", target]]
    commands += [[*convert, given.drafter, "--target-model-dir", folder, "--outfile", drafter], server]
    warnings = []
    if "is_causal" not in config and "sliding_attention" in config["layer_types"]:
        warnings.append(
            "llama.cpp lets every layer see the whole block, but this drafter's sliding layers are causal, so it will "
            "accept fewer drafts there. One that is trained with drafter.causal=false or true is served rightly."
        )
    candidates = config["dflash_config"].get("selector_top_k", 0)
    if config["hidden_size"] < (least := candidates * (candidates + 1)):
        warnings.append(f"llama.cpp cannot load a DFlash2 drafter that is narrower than {least}, as this one is.")
    if config.get("attention_bias"):
        warnings.append("llama.cpp cannot load a drafter with attention biases, as this one has.")
    if (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        warnings.append("llama.cpp ignores this drafter's llama3 RoPE scaling, so it will accept fewer drafts there.")
    if given.sampled and served.kind != "dflash2":
        warnings.append("llama.cpp drafts greedily with this kind, so under sampling its acceptance differs from ours.")
    return Instructions(list(map(shlex.join, commands)), ["Run these in llama.cpp's source folder."], warnings)
