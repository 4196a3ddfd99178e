"""FP8's backward pass needs each cast and its transpose, which one compiled kernel stores."""

import pytest
import torch

from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph


def both_ways(x):
    rounded = fp8.cast(x, dtype=torch.float8_e5m2)
    return rounded, rounded.transposed()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 16), (256, 64), (2048, 576), (16384, 2048)])
def test_a_compiled_cast_and_its_transpose_hold_the_bytes_that_pytorch_gives(shape):
    torch.manual_seed(0)
    x = torch.randn(shape, device="cuda").bfloat16()
    rounded, transposed = graph(both_ways, compiled=True)(x)
    scale = (x.abs().max().double() / 57344).log2().ceil().exp2().float()
    expected = (x.float() / scale).to(torch.float8_e5m2).view(torch.uint8)
    assert torch.equal(rounded.data.view(torch.uint8), expected)
    assert torch.equal(transposed.data.view(torch.uint8), expected.T)
