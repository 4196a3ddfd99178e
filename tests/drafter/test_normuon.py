"""NorMuon, against a singular value decomposition and against its formula for one matrix."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.drafter.kinds import KINDS
from dflash_ddp.drafter.optimizer import NorMuon, orthogonalized


def assert_orthogonalizes(rows, columns, seed, size, device="cpu"):
    """The matrix has singular values over a range of 300."""
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns, device=device), full_matrices=False)
    values = size * torch.logspace(0, -2.5, len(right), device=device).minimum(
        1 / torch.arange(1, len(right) + 1, device=device) ** 0.5
    )
    in_their_basis = left.T @ orthogonalized((left * values @ right)[None])[0].float() @ right.T
    assert in_their_basis.diag().min() > 0.6 and torch.linalg.matrix_norm(in_their_basis, 2) < 1.42
    assert (in_their_basis - in_their_basis.diag().diag()).norm() < 0.1 * in_their_basis.norm()


@given(
    rows=st.integers(1, 70), columns=st.integers(1, 70), seed=st.integers(0, 99), size=st.sampled_from([1e-9, 1, 1e6])
)
def test_singular_vectors_stay_and_singular_values_come_near_one(rows, columns, seed, size):
    assert_orthogonalizes(rows, columns, seed, size)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(576, 1536), (6144, 2048)])
def test_singular_values_come_near_one_in_float16_too(shape):
    assert_orthogonalizes(*shape, 0, 1e-3, "cuda")


@pytest.mark.parametrize(("device", "error"), [("cpu", 1e-4), pytest.param("cuda", 2e-2, marks=pytest.mark.gpu)])
def test_stacked_steps_equal_the_formula_for_one_matrix_at_a_time(device, error):
    torch.manual_seed(0)
    shapes = {"a": (12, 5), "b": (12, 5), "c": (12, 5), "kernel_projection": (12, 5), "wide": (4, 9)}
    weights = {name: torch.randn(shape, requires_grad=True, device=device) for name, shape in shapes.items()}
    expected = {name: [weight.detach().clone(), 0, 0] for name, weight in weights.items()}
    optimizer = NorMuon(
        weights, momentum=0.8, weight_decay=0.1, rate_of=KINDS["dflash2"].normuon_rate, stack_entries=2 * 12 * 5
    )
    for lr in (0.1, 0.3, 0.2):
        for name, (weight, momentum, power) in expected.items():
            gradient = torch.randn_like(weight) * torch.rand(len(weight), 1, device=device)
            weights[name].grad = gradient.clone()
            momentum = 0.8 * momentum + gradient
            update = orthogonalized((gradient + 0.8 * momentum)[None])[0].float()
            power = 0.95 * power + update.square().mean(1, True)
            update = update / power.sqrt()
            rate = lr * (0.05 if name == "kernel_projection" else 0.2) / update.square().mean().sqrt()
            expected[name] = [weight * (1 - 0.1 * lr) - rate * update, momentum, power]
        optimizer.step(lr)
    torch.testing.assert_close(weights, {name: each[0] for name, each in expected.items()}, atol=error, rtol=0)


def test_a_gradient_of_zeros_moves_nothing():
    weight = torch.ones(3, 4, requires_grad=True)
    weight.grad = torch.zeros(3, 4)
    NorMuon({"a": weight}, 0.8, 0.0).step(1.0)
    assert weight.eq(1).all()
