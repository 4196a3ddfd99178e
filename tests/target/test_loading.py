"""Loading a target's config, tokenizer and weights, and the messages for those that cannot be loaded."""

import dataclasses
import shutil

import pytest
import torch
from families import (
    CPU,
    TAPS,
    build,
    conversations,
    edit_config,
    features_alone,
    features_packed,
    load_target,
    quantize_to_fp8,
    save,
    saved,
)
from safetensors.torch import load_file, save_file

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import from_pretrained, keeping_tokenizers, load_facts, load_tokenizer
from dflash_ddp.engines.serving import serving_notes
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import load_model


def described(folder, model_type, **sizes):
    """Return a target whose folder holds only a config.json."""
    from transformers import AutoConfig

    AutoConfig.for_model(model_type, **sizes).save_pretrained(folder)
    return TargetSettings(name=str(folder))


@pytest.mark.parametrize(
    ("model_type", "sizes", "expected"),
    [
        ("qwen3_moe", dict(moe_intermediate_size=1536, num_experts_per_tok=8), dict(mlp_size=12288)),
        ("qwen3_5_moe", {}, dict(mlp_size=8 * 512 + 512, head_size=256, vocab_size=248320)),
        ("gpt_oss", {}, dict(mlp_size=4 * 2880, rope_theta=150000.0, head_size=64)),
        ("gemma2", {}, dict(embedding_scale=48.0, logit_cap=30.0)),
        ("gemma3", {}, dict(embedding_scale=48.0, logit_cap=None, rope_theta=1e6)),
        ("gemma4", {}, dict(embedding_scale=48.0, rope_theta=1e6, head_size=256)),
        ("phi3", {}, dict(head_size=96, embedding_scale=1.0, logit_scale=1.0)),
    ],
)
def test_facts_come_from_the_config_alone(tmp_path, model_type, sizes, expected):
    facts = dataclasses.asdict(load_facts(described(tmp_path, model_type, **sizes)))
    assert {name: facts[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("model_type", "said"),
    [
        ("qwen3", []),
        ("qwen3_5", []),
        ("mistral3", ["SGLang cannot"]),
        ("glm4_moe_lite", ["vLLM cannot"]),
        ("nemotron_h", ["Check that"]),
        ("qwen2", ["SGLang cannot"]),
        ("gemma3", ["vLLM cannot", "SGLang cannot"]),
        ("gemma4", []),
        ("olmo2", ["Check that"]),
    ],
)
def test_start_up_says_which_engine_cannot_use_a_drafter(tmp_path, model_type, said):
    notes = serving_notes(described(tmp_path, model_type), "dflash")
    assert all(note.startswith(start) for note, start in zip(notes, said, strict=True))


def test_a_model_of_another_kind_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="is a gpt2 model"):
        load_facts(described(tmp_path, "gpt2"))


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no config\.json"):
        load_facts(TargetSettings(name=str(tmp_path)))


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("with_settings", [False, True])
def test_a_folder_saved_without_its_tokenizer_is_refused(tmp_path, model_type, with_settings):
    if with_settings:
        (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    with pytest.raises(UserError, match="has no tokenizer"):
        load_tokenizer(described(tmp_path, model_type))


def test_a_tokenizer_saved_as_vocabulary_and_merges_is_read(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    assert load_tokenizer(described(tmp_path, "qwen3")).encode("aba") == [2, 0]


def test_a_reason_of_several_lines_is_given_whole():
    class Loader:
        def from_pretrained(*_, **__):
            raise ValueError("It needs one of: \n(1) this, \n(2) that.\n\nGeneral advice.")

    with pytest.raises(UserError, match=r"It needs one of: \(1\) this, \(2\) that\.$"):
        from_pretrained(Loader, TargetSettings(name="some/model"))


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    target = described(tmp_path / "model", "llama")
    mark = tmp_path / "ran"
    edit_config(tmp_path / "model", model_type="homemade", auto_map={"AutoConfig": "homemade.Config"})
    (tmp_path / "model" / "homemade.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'homemade'\n"
    )
    with pytest.raises(UserError, match=r"target\.trust_remote_code=true"):
        load_facts(target)
    assert not mark.exists()
    assert load_facts(dataclasses.replace(target, trust_remote_code=True)).hidden_size == 4096
    assert mark.exists()


@pytest.mark.parametrize("damage", ["missing", "misshapen", "unknown scale", "cut short"])
def test_damaged_weights_are_refused_and_not_made_up(tmp_path, damage):
    target = save(build("qwen3"), tmp_path)
    path = tmp_path / "model.safetensors"
    name = "model.layers.1.mlp.up_proj"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    if damage == "missing":
        del tensors[f"{name}.weight"]
    if damage == "misshapen":
        tensors[f"{name}.weight"] = torch.ones(3, 3)
    if damage == "unknown scale":
        tensors[f"{name}.weight_scale"] = torch.ones(3, 3)
    save_file(tensors, path)
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="cut short" if damage == "cut short" else name):
        load_model(target, CPU)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_a_published_fp8_checkpoint_gives_features_close_to_its_originals(tmp_path, family):
    model = build(family, initializer_range=0.05)
    chats = conversations([40, 21])
    settings = save(model, tmp_path)
    quantize_to_fp8(tmp_path, block=16)
    target, _ = load_target(settings, TAPS, CPU, chats)
    expected = features_alone(model, chats)
    assert target.packing
    assert 0.005 < (features_packed(target, chats) - expected).norm() / expected.norm() < 0.15


def test_gpt_oss_loads_from_its_published_mxfp4_layout(tmp_path):
    model = build("gpt_oss")
    chats = conversations([40, 21])
    settings = save(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))  # 32 weights share a power of two.
            weight.copy_((values[codes] * 2**-5).flatten(-2).mT)
            del tensors[name]
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    target, _ = load_target(settings, TAPS, CPU, chats)
    torch.testing.assert_close(features_packed(target, chats), features_alone(model, chats), atol=5e-4, rtol=1e-3)


def test_a_wrapper_that_has_no_text_only_class_loads(tmp_path):
    vision = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, head_dim=8)
    model = build("mistral3", vision=vision)
    chats = conversations([20, 9])
    target, _ = load_target(save(model, tmp_path), TAPS, CPU, chats)
    assert target.packing
    torch.testing.assert_close(features_packed(target, chats), features_alone(model, chats), atol=5e-4, rtol=1e-3)


def test_a_target_over_several_ranks_is_refused_in_one_process():
    with pytest.raises(UserError, match=r"target\.gpus=2 needs"):
        load_model(dataclasses.replace(saved("qwen3"), gpus=2), CPU)


def test_stop_tokens_are_gathered_from_model_and_tokenizer(tmp_path):
    model = build("qwen3", eos_token_id=0)
    model.generation_config.eos_token_id = [7, 0]
    assert stop_tokens(save(model, tmp_path)) == [0, 2, 7]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_a_target_runs_the_same_kernels_with_any_release_of_transformers(family, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    model = load_model(saved(family), CPU)
    assert not model.use_kernels
    assert model.get_decoder().layers[0].mlp.experts.config._experts_implementation == "grouped_mm"


def test_a_job_reads_the_tokenizer_once_and_the_next_job_reads_it_again(tiny_target, tmp_path):
    target = TargetSettings(name=str(shutil.copytree(tiny_target, tmp_path / "target")))
    with keeping_tokenizers():
        first = load_tokenizer(target)
        (tmp_path / "target/chat_template.jinja").write_text("changed")
        assert load_tokenizer(target) is first and first.chat_template != "changed"
    assert load_tokenizer(target).chat_template == "changed"
    with keeping_tokenizers():
        assert load_tokenizer(target).chat_template == "changed"
