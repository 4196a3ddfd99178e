"""A CPU emulates the scaled matmul, so the arithmetic is tested there too."""

import pytest
import torch
from drafters import KINDS, gradients, learn, make_learner, make_row, make_spec

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph
from dflash_ddp.drafter.learner import Totals


def error(ours, theirs):
    return float((ours.float() - theirs).norm() / theirs.norm())


def test_a_product_by_row_is_not_spoilt_by_one_huge_token():
    torch.manual_seed(0)
    x, weight = torch.randn(9, 40), torch.randn(32, 40)
    x[0] *= 1e6
    x[1] = 0
    by_row = fp8.matmul(fp8.cast(x, by_row=True), fp8.cast(weight, by_row=True), torch.float32)
    by_tensor = fp8.matmul(fp8.cast(x), fp8.cast(weight), torch.float32)
    assert not by_row[1].any()
    assert 0.01 < error(by_row[2:], x[2:] @ weight.T) < 0.05 < 0.5 < error(by_tensor[2:], x[2:] @ weight.T)


def test_all_three_products_of_a_trained_layer_are_within_fp8s_rounding():
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in [(50, 32), (16, 32), (48, 32)]]
    upstream = [1e-6 * torch.randn(50, 16), 1e-6 * torch.randn(50, 48)]
    ours, exact = fp8.TrainedLinear.apply(*inputs), [inputs[0] @ weight.T for weight in inputs[1:]]
    pairs = zip(*([*each, *torch.autograd.grad(each, inputs, upstream)] for each in (ours, exact)), strict=True)
    assert all(0.01 < error(a.detach(), b.detach()) < 0.07 for a, b in pairs)


@pytest.mark.gpu
def test_compiled_kernels_agree_on_a_scale_that_rounding_would_halve():
    x = torch.full((4096, 64), 448.0, dtype=torch.bfloat16, device="cuda")
    weight = fp8.cast(torch.ones(32, 64, device="cuda"), by_row=True)
    gain = torch.linspace(0.99, 1.01, 4096, device="cuda")[:, None]  # Some rows round down to the format's largest.
    product = graph(lambda x: fp8.matmul(fp8.cast((x * gain).bfloat16(), by_row=True), weight, x.dtype), compiled=True)
    torch.testing.assert_close(product(x).float(), (x * gain).sum(1, True).expand(-1, 32), rtol=0.08, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "loss", "biased"), [("dflash", "ce", False), ("dflash2", "kl", False), ("dflash", "ce", True)]
)
def test_loss_and_gradients_in_fp8_are_close_to_float32s(kind, loss, biased, device):
    spec = make_spec(**KINDS[kind], hidden_size=64, vocab_size=112, candidates=112, attention_bias=biased)
    on_gpu = device == "cuda"
    dtype, row = torch.bfloat16 if on_gpu else torch.float32, make_row([(9, 60), (5, 40)], 123)
    ours = make_learner(spec, 51, dtype, device, compiled=on_gpu, loss=loss, precision="fp8")
    exact = make_learner(spec, 51, torch.float32, device, loss=loss)
    for learner in (ours, exact):
        for name, weight in learner.drafter.named_parameters():
            if "kernel_projection" in name:  # These start at zero. At full random size they triple any rounding.
                weight.data /= 8
        learn(learner, row)
    assert Totals.read(ours.totals).loss == pytest.approx(Totals.read(exact.totals).loss, rel=0.04)
    for (name, gradient), expected in zip(gradients(ours).items(), gradients(exact).values(), strict=True):
        assert 0.01 < error(gradient, expected) < 0.25, name
        # Rounding errs in all directions. A wrong scale, or a lost term, errs along the gradient.
        assert float((gradient * expected).sum() / expected.square().sum()) == pytest.approx(1, abs=0.1), name
