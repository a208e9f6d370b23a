"""A rank cut down to what is distinct about it, so that many steps of a deep model take little time."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from mlaserve.kernels.types import Weight
from mlaserve.models.builder import Linear
from mlaserve.models.layers.gqa import Gqa
from mlaserve.models.layers.mla import Mla
from mlaserve.models.layers.mlp import Mlp
from mlaserve.models.layers.moe import Moe
from mlaserve.models.model import Layer, Model
from mlaserve.server.runner.runner import Runner


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Set attributes of one object for a while. Methods of its class are shadowed."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _forms(part: object) -> Hashable:
    """The shapes and formats of all weights in a part of a layer."""
    if isinstance(part, Weight):
        return part.kind, part.data.dtype, part.data.shape, part.row_group, part.column_group, part.activations
    if isinstance(part, Layer | Mla | Gqa | Mlp | Moe | Linear):
        return _forms(tuple(vars(part).values()))
    return tuple(map(_forms, part)) if isinstance(part, tuple) else None


def distinct_layers(model: Model) -> list[int]:
    """The last layer of each kind."""
    return sorted({_forms(layer): index for index, layer in enumerate(model.layers)}.values())


@contextmanager
def stand_in(runner: Runner) -> Iterator[None]:
    """Inside, the model has only the last layer of each kind, and a collective gives a rank its own data back.

    The kernels and their shapes stay the same, and no rank waits for another.
    """
    model = runner.model
    kept = distinct_layers(model)
    caches = [runner.caches[index] for index in kept] + runner.caches[len(model.layers) :]
    with ExitStack() as stack:
        stack.enter_context(replaced(model, layers=[model.layers[index] for index in kept]))
        stack.enter_context(replaced(runner, caches=caches))
        for group in (model.mesh.tp, model.mesh.dp, model.mesh.world):
            if group.size > 1:

                def all_gather(x: Tensor, size: int = group.size) -> Tensor:
                    return x.repeat(size, *(1,) * (x.ndim - 1))

                def reduce_scatter(x: Tensor, size: int = group.size, index: int = group.index) -> Tensor:
                    return x.chunk(size)[index].clone()

                local = {"all_gather": all_gather, "reduce_scatter": reduce_scatter}
                stack.enter_context(replaced(group, handle=None, all_to_all=lambda x, out: out.copy_(x), **local))
        yield
