"""Quantized checkpoints. The layouts are written out number by number; `make test-engines` uses vLLM's packers."""

import json
import shutil

import numpy as np
import pytest
import torch
from families import build, edit_config, save
from safetensors.torch import load_file, save_file

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.target.loading import read_layer, read_vocabulary

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, order=range(8)):
    """Pack each eight neighbouring 4-bit codes into one int32."""
    rows = [
        [sum(row[at + n] << 4 * place for place, n in enumerate(order)) for at in range(0, len(row), 8)]
        for row in codes.tolist()
    ]
    return torch.tensor(np.array(rows, np.uint32).view(np.int32))


def quantized(layout, outputs, inputs=64):
    """Return a random matrix, and the tensors that store it in this layout."""
    torch.manual_seed(0)
    codes = torch.randint(16, (outputs, inputs))
    zeros = torch.randint(1, 16, (outputs, inputs // 16))
    scales = (torch.rand(outputs, inputs // 16) + 0.5).to(torch.float8_e4m3fn).float()
    each_scale, each_zero = (each.repeat_interleave(16, 1) for each in (scales, zeros))
    nibbles = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    e4m3 = scales.to(torch.float8_e4m3fn)
    awq = [0, 2, 4, 6, 1, 3, 5, 7]
    in_fp8 = codes.to(torch.float8_e4m3fn)
    return {
        "fp8 by tensor": (codes * 0.5, {"weight": in_fp8, "weight_scale": torch.tensor(0.5)}),
        "fp8 by output": (codes * scales[:, :1], {"weight": in_fp8, "weight_scale": scales[:, :1]}),
        "modelopt nvfp4": (
            E2M1[codes] * each_scale * 3,
            {"weight": nibbles, "weight_scale": e4m3, "weight_scale_2": torch.tensor(3.0)},
        ),
        "compressed nvfp4": (
            E2M1[codes] * each_scale / 4,
            {"weight_packed": nibbles, "weight_scale": e4m3, "weight_global_scale": torch.tensor([4.0])},
        ),
        "compressed int4": (
            (codes - 8) * each_scale,
            {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)},
        ),
        "gptq": (
            (codes - each_zero) * each_scale,
            {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T},
        ),
        "awq": (
            (codes - each_zero) * each_scale,
            {"qweight": words(codes.T, awq), "qzeros": words(zeros.T, awq), "scales": scales.T},
        ),
    }[layout]


@pytest.mark.parametrize(
    "layout", ["fp8 by tensor", "fp8 by output", "modelopt nvfp4", "compressed nvfp4", "compressed int4", "gptq", "awq"]
)
def test_a_quantized_head_and_layer_are_read(tmp_path, layout):
    target = save(build("qwen3"), tmp_path)
    matrices = {}
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    for module in ("lm_head", "model.layers.2.mlp.up_proj"):
        matrices[module], parts = quantized(layout, len(tensors.pop(f"{module}.weight")))
        tensors |= {f"{module}.{name}": part.contiguous() for name, part in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    head, up = matrices.values()
    vocabulary = read_vocabulary(target, load_facts(target))
    assert vocabulary.head.equal(head) and vocabulary.embedding.equal(tensors["model.embed_tokens.weight"])
    assert read_layer(target, 2, ["mlp.up_proj.weight"])["mlp.up_proj.weight"].equal(up)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {}},
        None,
    ],
)
@pytest.mark.parametrize("command", [api.train, api.capture])
def test_what_only_vllm_can_run_is_refused_before_the_data_is_prepared(
    small, tiny_target, tmp_path, quantization, command, monkeypatch
):
    # vLLM brings this package, with which transformers runs that format too.
    quantizer = "transformers.quantizers.quantizer_compressed_tensors"
    monkeypatch.setattr(f"{quantizer}.is_compressed_tensors_available", lambda *_: False)
    folder = shutil.copytree(tiny_target, tmp_path / "target")
    if quantization:
        edit_config(folder, quantization_config=quantization)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    keys = [f"target.name={folder}", f"output_dir={tmp_path}/run"]
    if command is api.capture:
        keys.append(f"features.path={tmp_path}/h")
    with pytest.raises(UserError, match=r"quantized with .* features\.url"):
        command(api.load_settings(*small, *keys))
    assert not (tmp_path / "run/corpus").exists()
