"""The commands that serve an exported drafter, and what each engine can and cannot do with it."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import counted
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.kinds import KINDS, Kind, kind_of_export

# vLLM does not start unless its cache holds a recurrent state for each request that it may run, 1,024 by default.
HYBRID_REQUESTS = 64
# This is llama.cpp's default. Each request gets its own KV cache, since fewer drafts are accepted in a shared one.
LLAMA_REQUESTS = 4
# From this many requests on, each further draft slows a round markedly. See the cost of a round in docs/benchmarks.md.
BUSY_REQUESTS = 32
FEW_DRAFTS = 3
ONE_STATE = "--use-replayssm"  # Without it, each request to a Qwen hybrid holds a recurrent state for each draft.

_BOTH = ("vLLM", "SGLang")
# For each model_type, these are the engines whose implementation of that family hands tapped layers to a drafter.
# They were read from the source of vLLM 0.33.0 and SGLang 0.5.23.
_ENGINES = {
    **dict.fromkeys(["llama", "mistral", "phi3", "gpt_oss", "gemma4", "deepseek_v2", "deepseek_v3"], _BOTH),
    **dict.fromkeys(["qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], _BOTH),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa", "kimi_k25"], _BOTH),
    **dict.fromkeys(["qwen2", "qwen2_5_vl", "granite", "minimax_m2", "mistral3", "deepseek_v4"], ("vLLM",)),
    **dict.fromkeys(["lfm2", "glm4_moe_lite"], ("SGLang",)),
    **dict.fromkeys(["gemma2", "gemma3", "mixtral", "glm4_moe"], ()),
}


class Sampling(NamedTuple):
    """The sampling with which the drafter was measured. It has no penalty and no min-p."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token


@dataclass(frozen=True)
class Deployment:
    target: str  # This is a hub name or a folder.
    drafter: str
    context: int  # The longest request has this many tokens.
    on_hub: bool = False  # This is true if `target` is a hub name.
    gpus: int = 1
    remote_code: bool = False
    sampled: bool = False  # This is true if requests have a temperature.
    drafts: dict[str, int] = field(default_factory=dict)  # This has each engine that was faster with fewer drafts.
    sampling: Sampling = field(default_factory=Sampling)  # This is the default for requests that name none.


class Instructions(NamedTuple):
    commands: list[str]  # These are shell commands, and the last one starts the server.
    notes: list[str]
    warnings: list[str]


def serving_commands(export: ExportDir, deployment: Deployment) -> dict[str, Instructions]:
    """Returns the instructions for each engine, by the engine's name."""
    config = read_json(export.config)
    provenance = read_json(export.provenance)
    all_drafts = config["block_size"] if config.get("sample_from_anchor") else config["block_size"] - 1
    thinking = {} if provenance.get("thinking") is None else {"enable_thinking": provenance["thinking"]}
    variables = thinking | provenance.get("template_kwargs", {})
    revision = ["--revision", provenance["revision"]] if provenance.get("revision") and deployment.on_hub else []
    instructions = {}
    for engine, write in (("vLLM", _vllm), ("SGLang", _sglang), ("llama.cpp", _llama_cpp)):
        drafts = deployment.drafts.get(engine, all_drafts)
        served = _Served(deployment, config, kind_of_export(config), drafts, revision, variables, provenance)
        instructions[engine] = write(served)
    return instructions


class _Served(NamedTuple):
    """Everything from which one engine's instructions are written."""

    deployment: Deployment
    config: dict[str, Any]  # This is the drafter's config.json.
    kind: Kind
    drafts: int
    revision_arguments: list[str]
    template_variables: dict[str, Any]
    provenance: dict[str, Any]

    def shared_arguments(self, context_option: str, gpus_option: str) -> list[str]:
        """Returns the arguments that vLLM and SGLang share, apart from the names of two options."""
        words = [*self.revision_arguments, context_option, str(self.deployment.context)]
        if self.deployment.gpus > 1:
            words += [gpus_option, str(self.deployment.gpus)]
        if self.deployment.remote_code:
            words.append("--trust-remote-code")
        if self.template_variables:
            words += ["--default-chat-template-kwargs", json.dumps(self.template_variables)]
        return words

    def split_warnings(self) -> list[str]:
        gpus = self.deployment.gpus
        heads = self.config["num_attention_heads"]
        kv_heads = self.config["num_key_value_heads"]
        if heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0):
            return []
        both = f"{counted(heads, 'head')} and {counted(kv_heads, 'KV head')}"
        return [f"The drafter's {both} do not divide among {gpus} GPUs; use another number."]


def _vllm(served: _Served) -> Instructions:
    given = served.deployment
    speculation = {"method": served.kind.engine_method, "model": given.drafter, "num_speculative_tokens": served.drafts}
    if given.sampled:
        speculation["draft_sample_method"] = "probabilistic"
    words = ["vllm", "serve", given.target, "--speculative-config", json.dumps(speculation)]
    words += served.shared_arguments("--max-model-len", "--tensor-parallel-size")
    if served.provenance.get("hybrid"):
        words += ["--max-num-seqs", str(HYBRID_REQUESTS)]
    # vLLM still takes the stop tokens from generation_config.json.
    words += ["--generation-config", "vllm", "--override-generation-config", json.dumps(given.sampling._asdict())]
    notes = []
    if served.kind.needs_vllm_v2 or len(set(served.config["layer_types"])) > 1:
        notes.append("It needs the V2 model runner, which is the default: do not set VLLM_USE_V2_MODEL_RUNNER=0.")
    notes += served.kind.vllm_notes
    if served.drafts > FEW_DRAFTS:
        notes.append(f"For {BUSY_REQUESTS} or more requests at once, time it with {FEW_DRAFTS} drafts too.")
    if (served.provenance.get("model_type") or "").startswith("qwen3_5"):
        notes.append(f"In vLLM 0.36, adding {ONE_STATE} makes rounds cheaper, and lets more requests run at once.")
    return Instructions([shlex.join(words)], notes, served.split_warnings())


def _sglang(served: _Served) -> Instructions:
    words = ["python", "-m", "sglang.launch_server", "--model-path", served.deployment.target]
    words += ["--speculative-algorithm", served.kind.engine_method.upper()]
    words += ["--speculative-draft-model-path", served.deployment.drafter]
    words += served.kind.sglang_arguments(served.drafts)
    words += served.shared_arguments("--context-length", "--tp-size")
    words += ["--sampling-defaults", "openai"]  # Its chat endpoint ignores --preferred-sampling-params.
    sampling = served.deployment.sampling
    notes = []
    if sampling != Sampling(temperature=1):
        fields = f"temperature={sampling.temperature:g}, top_p={sampling.top_p:g}"
        if sampling.top_k:
            fields += f", top_k={sampling.top_k:g}"
        notes.append(f"It has no argument for the default temperature, so send {fields} with each request.")
    return Instructions([shlex.join(words)], notes, served.split_warnings())


def _llama_cpp(served: _Served) -> Instructions:
    given = served.deployment
    name = f"./{Path(given.target).name}"
    folder = name if given.on_hub else given.target
    target = f"{name}.gguf"
    drafter = f"{name}-drafter.gguf"

    server = ["llama-server", "-m", target, "-md", drafter, "--spec-type", f"draft-{served.kind.name}"]
    server += ["--spec-draft-n-max", str(served.drafts), "--metrics"]
    server += ["-np", str(LLAMA_REQUESTS), "--no-kv-unified", "-c", str(LLAMA_REQUESTS * given.context)]
    if given.sampled and served.kind.llama_cpp_samples:
        server += ["--spec-draft-sampling", "probabilistic"]
    if served.template_variables:
        server += ["--chat-template-kwargs", json.dumps(served.template_variables)]
    # Whatever is left out here comes from generation_config.json, through the converted file, or from llama.cpp itself.
    server += ["--samplers", "penalties;temperature;top_k;top_p;min_p", "--temp", f"{given.sampling.temperature:g}"]
    server += ["--top-p", f"{given.sampling.top_p:g}", "--top-k", str(given.sampling.top_k)]
    server += ["--min-p", "0", "--repeat-penalty", "1", "--mirostat", "0"]

    commands = []
    if given.on_hub:
        commands.append(["hf", "download", given.target, *served.revision_arguments, "--local-dir", folder])
    convert = ["python", "convert_hf_to_gguf.py"]
    commands.append([*convert, folder, "--outfile", target])
    commands.append([*convert, given.drafter, "--target-model-dir", folder, "--outfile", drafter])
    commands.append(server)
    notes = ["Run these in llama.cpp's source folder."]
    return Instructions([shlex.join(words) for words in commands], notes, _llama_cpp_warnings(served))


def _llama_cpp_warnings(served: _Served) -> list[str]:
    config = served.config
    warnings = []
    if "is_causal" not in config and "sliding_attention" in config["layer_types"]:
        warnings.append(
            "llama.cpp lets every layer see the whole block, but this drafter's sliding layers are causal, so it will "
            "accept fewer drafts there. One that is trained with drafter.causal=false or true is served correctly."
        )
    warnings += served.kind.llama_cpp_warnings(config)
    if config.get("attention_bias"):
        warnings.append("llama.cpp cannot load a drafter with attention biases, as this one has.")
    if (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        warnings.append("llama.cpp ignores this drafter's llama3 RoPE scaling, so it will accept fewer drafts there.")
    if served.deployment.sampled and not served.kind.llama_cpp_samples:
        warnings.append("llama.cpp drafts greedily with this kind, so under sampling its acceptance differs from ours.")
    return warnings


def family_warning(model_type: str, kind: str, engine: str) -> str | None:
    """Returns a warning if `engine` may not serve this kind of drafter for this family of targets.

    `model_type` is the outermost one, since an engine implements a multimodal wrapper apart from the text model inside.
    """
    family = model_type.removesuffix("_text")
    engines = _ENGINES.get(family)
    if engines is None or (not engines and engine not in _BOTH):
        return f"Check that your engine serves DFlash drafters for {family} targets: no engine is known to."
    if engine in _BOTH and engine not in engines:
        return f"{engine} cannot use a DFlash drafter with {family} targets: its model hands out no hidden states."
    return KINDS[kind].family_warning(family, engine)


def serving_notes(target: TargetSettings, kind: str) -> list[str]:
    """Returns the warnings that a user should see before days of training. It reads no weights."""
    model_type = load_config(target).model_type
    warnings = (family_warning(model_type, kind, engine) for engine in _BOTH)
    return list(dict.fromkeys(filter(None, warnings)))
