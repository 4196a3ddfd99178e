"""Tiny random targets of every family, saved as they are published, and what the tests do with them."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.records import Row
from dflash_ddp.target.loading import hide_gpu_kernels, load_model
from dflash_ddp.target.self_check import checked_target

CPU = torch.device("cpu")
TAPS = [1, 3]
SIZES = dict(
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=5,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    vocab_size=272,
    max_position_embeddings=2048,
    initializer_range=0.1,
    bos_token_id=None,
    eos_token_id=2,
    pad_token_id=None,
)
WINDOWED = dict(sliding_window=12, layer_types=["sliding_attention", "full_attention"] * 2 + ["full_attention"])
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
LINEAR = dict(
    layer_types=["linear_attention", "linear_attention", "full_attention", "linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
)
LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64)
SIGLIP = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, image_size=32)
FAMILIES = {
    "llama": dict(tie_word_embeddings=True),
    "mistral": dict(sliding_window=12),
    "phi3": dict(rope_parameters=LONG_ROPE, original_max_position_embeddings=100),
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "gpt_oss": dict(WINDOWED, num_local_experts=4, num_experts_per_tok=2),
    "gemma2": dict(WINDOWED, attn_logit_softcapping=0.5, final_logit_softcapping=2.0, query_pre_attn_scalar=16),
    "gemma3": dict(WINDOWED, vision=SIGLIP),
    "gemma4_text": dict(
        WINDOWED,
        final_logit_softcapping=2.0,
        global_head_dim=32,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=272,
    ),
    "granite": dict(embedding_multiplier=3.0, logits_scaling=2.0),
    "lfm2": dict(layer_types=["conv", "conv", "full_attention", "conv", "full_attention"], block_multiple_of=16),
    "qwen3_5": dict(LINEAR, vision=VISION),
    "qwen3_5_moe": dict(LINEAR | EXPERTS, shared_expert_intermediate_size=16, vision=VISION),
}
_SCRATCH = tempfile.TemporaryDirectory()

if not torch.cuda.is_available():
    hide_gpu_kernels()


def build(family, dtype=torch.float32, **changes):
    """Return a tiny random model. A family that has a `vision` entry gets its multimodal wrapper."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    sizes = json.loads(json.dumps(SIZES | FAMILIES.get(family, {}) | changes))
    torch.manual_seed(0)
    vision = sizes.pop("vision", None)
    if vision:
        config = AutoConfig.for_model(family, text_config=sizes, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), dtype=dtype)
    for name, weight in model.requires_grad_(False).named_parameters():
        if "norm" in name or name.endswith(("_proj.bias", "proj_bias", "sinks")):
            weight.add_(torch.randn_like(weight) * 0.2)
        if name.endswith("A_log"):
            weight.fill_(-3)  # This gives a long memory, so that a wrong recurrent state shows.
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    return TargetSettings(name=str(folder))


@functools.cache
def _folder(family):
    return save(build(family), Path(_SCRATCH.name) / family, max_shard_size="400KB").name


def saved(family):
    return TargetSettings(name=_folder(family))


def load_target(settings, taps, device, chats, group=None):
    return checked_target(load_model(settings, device, group), load_facts(settings), taps, chats)


def reference(target, device=CPU, dtype=torch.float32):
    """Load the oracle, which is transformers' own model with its plainest attention."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(target.name, dtype=dtype, attn_implementation="eager").to(device)


def conversations(lengths, seed=0):
    draw = np.random.default_rng(seed)
    return [(draw.integers(4, 260, length), np.arange(length) >= length // 2) for length in lengths]


@torch.no_grad()
def features_alone(model, chats, taps=TAPS):
    """Return the oracle's features, from transformers reading each conversation by itself."""
    features = []
    for ids, _ in chats:
        states = model(torch.tensor(ids[None], device=model.device), output_hidden_states=True).hidden_states
        features.append(torch.cat([states[tap + 1][0] for tap in taps], -1))
    return torch.cat(features)


def features_packed(target, chats, padding=5):
    embedding = target.decoder.get_input_embeddings().weight
    row = Row.pack(chats, sum(len(ids) for ids, _ in chats) + padding)
    out = embedding.new_full((len(row.token_ids), len(target.taps) * embedding.shape[1]), torch.nan)
    target.features(row, out)
    assert out.isfinite().all()
    return out[: row.tokens]


def features_in_chunks(target, chats, row_tokens):
    embedding = target.decoder.get_input_embeddings().weight
    parts = []
    for chat in chats:
        for chunk in Row.pack([chat], row_tokens).chunks(row_tokens):
            out = embedding.new_full((row_tokens, len(target.taps) * embedding.shape[1]), torch.nan)
            target.features(chunk, out)
            parts.append(out[: chunk.tokens])
    return torch.cat(parts)


def grouped_matmul(x, weights, routes, gated):
    """Do what the experts' kernel does, with one float32 matmul for each expert."""
    x, weights = (each.data.float() * each.scale if isinstance(each, tuple) else each.float() for each in (x, weights))
    pairs_per_input = len(routes.pairs) // len(x)
    inputs_by_expert = x[routes.pairs // pairs_per_input].split(routes.starts.diff().tolist())
    products = [inputs @ weight for inputs, weight in zip(inputs_by_expert, weights.mT, strict=True)]
    out = x.new_full((len(routes.pairs), weights.shape[1]), torch.nan)
    out[routes.pairs] = torch.cat(products)
    if not gated:
        return out
    gate, up = out.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def quantize_to_fp8(folder, block):
    """Rewrite a checkpoint as Qwen and DeepSeek publish theirs: e4m3 projections, with a scale for each tile."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if ".layers." in name and name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            tiles = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scale = tiles.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (tiles / scale).to(torch.float8_e4m3fn).reshape(weight.shape)
            tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    layout = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}
    edit_config(folder, quantization_config=layout)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
