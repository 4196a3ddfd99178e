"""The forward pass in training: each stage is one compiled graph, with a backward pass that can run by itself."""

from collections.abc import Iterator

from torch import Tensor, nn

from dflash_ddp.core.devices import graph
from dflash_ddp.drafter.mask import Mask
from dflash_ddp.drafter.model import Drafter, Layer

LAYER_OPTIONS = {"realize_opcount_threshold": 100}  # Without it the queries' gradient is kept in float32.


def run_layer(layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask) -> Tensor:
    return layer(slots, table, layer.self_attn.keys_values(context, context_table), mask)


class TrainingStages:
    def __init__(self, compiled: bool, on_gpu: bool) -> None:
        self.sparse = compiled and on_gpu  # flex_attention has no backward on a CPU, and is fast only when compiled.
        self._context, self._drafts = graph(Drafter.context, compiled), graph(Drafter.drafts, compiled)
        self._layer = graph(run_layer, compiled, **LAYER_OPTIONS)
        self._cuts: list[tuple[Tensor, Tensor]] = []  # each stage's output, and the leaf that later stages read

    def context(self, drafter: Drafter, features: Tensor) -> Tensor:
        return self._cut(self._context(drafter, features))

    def layer(
        self, layer: Layer, slots: Tensor, table: Tensor, context: Tensor, context_table: Tensor, mask: Mask
    ) -> Tensor:
        # The embeddings ask for a gradient too, so that the first layer shares the others' graph.
        return self._cut(self._layer(layer, slots.requires_grad_(), table, context, context_table, mask))

    def drafts(self, drafter: Drafter, slots: Tensor) -> Tensor:
        return self._drafts(drafter, slots)

    def outputs(self, count: int) -> list[Tensor]:
        """Of the last `count` layers. A gradient that reaches one goes on in that layer's `backward_one`."""
        return [leaf for _, leaf in self._cuts[-count:]]

    def backward_one(self) -> None:
        """Through the latest stage that has not had its turn. All that read its output must have had theirs."""
        output, leaf = self._cuts.pop()
        output.backward(leaf.grad)

    def forget(self) -> None:
        self._cuts.clear()

    def _cut(self, output: Tensor) -> Tensor:
        leaf = output.detach().requires_grad_()
        self._cuts.append((output, leaf))
        return leaf


def flat_gradients(drafter: Drafter) -> Iterator[Tensor]:
    """A buffer for each stage, in the order of the backward pass. Each parameter's `.grad` becomes a view of one."""
    first: list[nn.Module] = [drafter.fc, drafter.hidden_norm]
    last = [child for child in drafter.children() if child not in (drafter.layers, *first)]
    for modules in (last, *([layer] for layer in reversed(drafter.layers)), first):
        parameters = [parameter for module in modules for parameter in module.parameters()]
        sizes = [parameter.numel() for parameter in parameters]
        flat = parameters[0].new_zeros(sum(sizes))
        for parameter, view in zip(parameters, flat.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        yield flat
