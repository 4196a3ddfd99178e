"""From summed gradients to new weights: the learning rate, and AdamW, Muon or NorMuon, whole or in shards."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.projection import Projection

WSD_FLOOR = 0.1  # The wsd schedule ends at this share of the peak rate.
UPDATE_RMS = 0.2  # NorMuon's updates have the size of AdamW's, so that one learning rate suits both.
ROW_DECAY = 0.95  # the decay of NorMuon's running size of each row
STACK_ENTRIES = 2**26  # NorMuon stacks matrices of one shape up to this size, to spare the host its kernel launches.
# These are the coefficients of four Newton-Schulz steps, in two pairs. Each step is the best odd quintic for the range
# that the step before leaves, with 2% to spare above for rounding. They take singular values from 0.002..1 into
# 0.64..1.36.
NEWTON_SCHULZ_PAIRS = (
    ((8.0931, -22.1512, 15.6111), (3.9803, -2.7681, 0.4957)),
    ((3.6843, -2.6488, 0.4956), (2.8204, -2.0356, 0.4320)),
)


def peak_rate(train: TrainSettings, steps: int) -> float:
    """train.lr, lowered for a run that is longer than train.lr_steps."""
    return train.lr * min(1, (train.lr_steps or steps) / steps) ** (1 / 3)


def learning_rate(train: TrainSettings, step: int, steps: int, warmup: int) -> float:
    """The rate at a step from 1 to `steps`. It rises linearly, may hold, and falls along a line or a cosine."""
    peak = peak_rate(train, steps)
    if step <= warmup:
        return peak * step / warmup
    decay_start = warmup
    if train.schedule in ("wsd", "trapezoid"):
        decay_start = max(warmup, steps - max(1, round(train.decay_share * steps)))
    progress = max(0, step - 1 - decay_start) / (steps - decay_start)
    if train.schedule in ("linear", "trapezoid"):
        return peak * (1 - progress)
    floor = WSD_FLOOR if train.schedule == "wsd" else 0.0
    return peak * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)


class Optimizer:
    """Steps the float32 master weights with fused AdamW. train.optimizer may give the matrices to Muon or NorMuon.

    As one of several `shards`, it holds state only for the parameters that it owns, and steps only those.
    """

    def __init__(self, drafter: Drafter, train: TrainSettings, shard: int = 0, shards: int = 1) -> None:
        self.parameters = dict(drafter.named_parameters())
        self.train = train
        self.device = drafter.fc.weight.device
        self.shard = shard
        self.shards = shards
        self._kind = drafter.spec.rules
        self._matrices = {f"{name}.weight" for name, each in drafter.named_modules() if isinstance(each, Projection)}
        self.owners = self._choose_owners()
        self._own = {name: weight for name, weight in self.parameters.items() if self.owners[name] == shard}

        self.normuon = NorMuon(self._own_of("normuon"), train.momentum, train.weight_decay, self._kind.normuon_rate)
        self._torch_optimizers = self._new_torch_optimizers()
        # The state is made now rather than in the first step, so that the warm-up meets the run's true peak of memory.
        self._state: dict[Tensor, dict[str, Tensor]] = dict(self.normuon.state)
        for name, weight in self._own.items():
            if weight not in self._state:
                self._state[weight] = {part: weight.new_zeros(shape) for part, shape in self._shapes(name).items()}
        for optimizer in self._torch_optimizers:
            for group in optimizer.param_groups:
                optimizer.state.update({weight: self._state[weight] for weight in group["params"]})

    def gradient_norm(self) -> Tensor:
        """The norm of the gradients that this shard owns."""
        return torch.nn.utils.get_total_norm(_gradients(self._own))

    def parts_by_owner(self, gradient: Tensor) -> list[tuple[int, Tensor]]:
        """Cuts one of `flat_gradients` into stretches that have one owner each."""
        storage = gradient.untyped_storage().data_ptr()
        inside = sorted(
            (weight.grad.storage_offset(), weight.numel(), self.owners[name])
            for name, weight in self.parameters.items()
            if weight.grad is not None and weight.grad.untyped_storage().data_ptr() == storage
        )
        stretches = [(owner, sum(size for _, size, _ in group)) for owner, group in groupby(inside, itemgetter(2))]
        owners, sizes = zip(*stretches, strict=True)
        return list(zip(owners, gradient.split(sizes), strict=True))

    def dtype_in_use(self, name: str) -> torch.dtype:
        """The precision in which the ranks that do not own a parameter need it. A matmul casts its matrix anyway."""
        return compute_dtype(self.device) if name in self._matrices else torch.float32

    def step(self, lr: float, weight: float, norm: float) -> None:
        """Divides the summed gradient by `weight`, clips it, and applies it. `norm` is the norm of that quotient."""
        if not self._own:
            return
        torch._foreach_div_(_gradients(self._own), weight * max(1.0, norm / self.train.max_grad_norm))
        for optimizer in self._torch_optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            with nullcontext() if self.device.type == "cuda" else _InFloat32():
                optimizer.step()
        self.normuon.step(lr)

    def state(self) -> Mapping[str, Tensor]:
        """This shard's live state tensors, by names that do not depend on the number of shards."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self._own.items():
            tensors |= {f"{name}.{part}": tensor for part, tensor in self._state[weight].items()}
        return tensors

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of all shards' state tensors, by the same names."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name in self.parameters:
            shapes |= {f"{name}.{part}": shape for part, shape in self._shapes(name).items()}
        return shapes

    def _algorithm(self, name: str) -> str:
        """The optimizer that steps this parameter, as train.optimizer would name it."""
        if self.parameters[name].ndim != 2 or any(part in name for part in self._kind.adamw_only):
            return "adamw"
        return self.train.optimizer

    def _own_of(self, algorithm: str) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._own.items() if self._algorithm(name) == algorithm}

    def _shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """The shapes of one parameter's state tensors."""
        shape = self.parameters[name].shape
        algorithm = self._algorithm(name)
        if algorithm == "adamw":
            return {"step": (), "exp_avg": shape, "exp_avg_sq": shape}
        if algorithm == "muon":
            return {"momentum_buffer": shape}
        return {"momentum_buffer": shape, "row_power": (shape[0], 1)}

    def _choose_owners(self) -> dict[str, int]:
        """The shard that steps each parameter. Muon needs whole matrices. Its work is evened out first, then memory."""

        def cost(name: str) -> tuple[int, int]:
            flops = 0 if self._algorithm(name) == "adamw" else orthogonalizing_flops(self.parameters[name])
            entries = sum(math.prod(shape) for shape in self._shapes(name).values())
            return flops, entries

        work = [0] * self.shards
        memory = [0] * self.shards
        owners = {}
        for name in sorted(self.parameters, key=cost, reverse=True):
            flops, entries = cost(name)
            load = work if flops else memory
            shard = load.index(min(load))
            owners[name] = shard
            work[shard] += flops
            memory[shard] += entries
        return {name: owners[name] for name in self.parameters}

    def _new_torch_optimizers(self) -> list[torch.optim.Optimizer]:
        for_adamw = self._own_of("adamw").values()
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in for_adamw if weight.ndim == 2], "weight_decay": self.train.weight_decay},
            {"params": [weight for weight in for_adamw if weight.ndim != 2]},
        ]
        adamw = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        for_muon = self._own_of("muon").values()
        if not for_muon:
            return [adamw]
        muon = torch.optim.Muon(
            for_muon, weight_decay=self.train.weight_decay, momentum=self.train.momentum, adjust_lr_fn="match_rms_adamw"
        )
        return [adamw, muon]


def _gradients(parameters: Mapping[str, Tensor]) -> list[Tensor]:
    return [weight.grad for weight in parameters.values() if weight.grad is not None]


class _InFloat32(TorchFunctionMode):
    """Turns casts to bf16 into copies. torch's Muon casts, and most CPUs run bf16 at a fiftieth of float32's speed."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is Tensor.bfloat16:
            return args[0].clone()
        return function(*args, **(kwargs or {}))


class _Stack(NamedTuple):
    """Matrices of one shape that NorMuon steps together, and their state."""

    weights: list[Tensor]
    rate: float  # a factor on the learning rate
    momentum: Tensor  # [count, rows, columns]
    row_power: Tensor  # [count, rows, 1]: the running mean of each row's squared norm


class NorMuon:
    """NorMuon (arXiv 2510.05491): Muon, with each row of the update divided by its own running size."""

    def __init__(
        self,
        matrices: Mapping[str, Tensor],
        momentum: float,
        weight_decay: float,
        rate_of: Callable[[str], float] = lambda _: 1.0,
        stack_entries: int = STACK_ENTRIES,
    ) -> None:
        """`rate_of` gives the factor on the learning rate for a matrix's name."""
        self.momentum = momentum
        self.weight_decay = weight_decay
        alike = defaultdict(list)
        for name, weight in matrices.items():
            alike[weight.shape, rate_of(name)].append(weight)

        self._stacks: list[_Stack] = []
        for (shape, rate), weights in alike.items():
            count = max(1, stack_entries // shape.numel())
            for start in range(0, len(weights), count):
                part = weights[start : start + count]
                buffer = part[0].new_zeros(len(part), *shape)
                row_power = part[0].new_zeros(len(part), shape[0], 1)
                self._stacks.append(_Stack(part, rate, buffer, row_power))

        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for stack in self._stacks:
            for weight, buffer, row_power in zip(stack.weights, stack.momentum, stack.row_power, strict=True):
                self.state[weight] = {"momentum_buffer": buffer, "row_power": row_power}

    def flops(self) -> int:
        """The FLOPs of one step's matmuls."""
        return sum(orthogonalizing_flops(weight) for weight in self.state)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Updates the matrices. It may overwrite their gradients."""
        for weights, rate, momentum, row_power in self._stacks:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            gradient = torch.stack(gradients) if len(weights) > 1 else gradients[0][None]
            momentum.lerp_(gradient, 1 - self.momentum)
            gradient.lerp_(momentum, self.momentum)  # This is Nesterov's momentum.
            update = orthogonalized(gradient)

            power = torch.linalg.vector_norm(update, dim=2, keepdim=True, dtype=torch.float32).square()
            row_power.lerp_(power, 1 - ROW_DECAY)
            by_row = (row_power + 1e-20).rsqrt()
            rms = ((power * by_row.square()).mean(1, True) / update.shape[2] + 1e-20).sqrt()
            by_row *= -lr * rate * UPDATE_RMS / rms
            _scaled_sums(weights, update, by_row, kept=1 - lr * self.weight_decay)


def orthogonalized(matrices: Tensor) -> Tensor:
    """The matrices, [count, rows, columns], with their singular values brought near 1.

    Each pair of steps runs on the small Gram matrix, so the large matrix is multiplied four times and not eight. That
    squares the condition number, which float16 bears and bf16 does not.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = torch.empty_like(matrices, dtype=torch.float16 if matrices.is_cuda else torch.float32)
    _scaled_sums(x.unbind(), matrices, _norms(matrices).reciprocal().expand(-1, x.shape[1], 1))

    first_pair, second_pair = NEWTON_SCHULZ_PAIRS
    gram = x @ x.mT
    # The Gram matrix gives a closer bound on the largest singular value than the norm above did.
    bound = _norms(gram).clamp_min(1e-4).to(x.dtype)
    x = _two_steps(gram.div_(bound), first_pair).mul_(bound.rsqrt()) @ x
    gram = x @ x.mT
    return _two_steps(gram, second_pair) @ x


def _two_steps(gram: Tensor, pair: Sequence[tuple[float, float, float]]) -> Tensor:
    """The matrix by which a pair of Newton-Schulz steps multiplies x, given the Gram matrix of x."""
    first = _quadratic(gram, *pair[0])
    second = _quadratic(first @ gram @ first, *pair[1])
    return second @ first


def _quadratic(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """Returns a + b * gram + c * gram @ gram."""
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial


def orthogonalizing_flops(weight: Tensor) -> int:
    """Each pair of steps has two matmuls with the matrix, and five among Gram matrices."""
    short, long = sorted(weight.shape)
    return len(NEWTON_SCHULZ_PAIRS) * 2 * short**2 * (2 * long + 5 * short)


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp_min(1e-20)


def _scaled_sums(outs: Sequence[Tensor], matrices: Tensor, by_row: Tensor, kept: float = 0.0) -> None:
    """Sets each of `outs` to `kept` times itself, plus its matrix with each row scaled by `by_row`."""
    for out, matrix, scale in zip(outs, matrices, by_row, strict=True):
        if out.is_cuda:
            from dflash_ddp.drafter.normuon_kernel import scaled_sum  # This import is late, since it needs Triton.

            scaled_sum(out, matrix, scale, kept)
        elif kept:
            out.mul_(kept).addcmul_(matrix, scale)
        else:
            torch.mul(matrix, scale, out=out)
