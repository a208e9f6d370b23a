"""How a model is cut over ranks, and which cuts are possible. Imports no torch."""

from typing import NamedTuple

from mlaserve.models.config import GroupedAttention, ModelConfig
from mlaserve.models.errors import ConfigError

SMALLEST_GROUP = 32  # no quantized matrix can be cut at a column that is not a multiple of this


class Layout(NamedTuple):
    tp: int = 1
    dp: int = 1
    expert_parallel: bool = False
    all_to_all: bool = False  # only with `expert_parallel`

    @property
    def world(self) -> int:
        return self.tp * self.dp


def share(size: int, parts: int, index: int, step: int = 1) -> range:
    """Part `index` of `size` items, cut at multiples of `step`. Earlier parts are never smaller; later may be empty."""
    each, spare = divmod(-(-size // step), parts)
    start, stop = (min((i * each + min(i, spare)) * step, size) for i in (index, index + 1))
    return range(start, stop)


def check_layout(config: ModelConfig, layout: Layout) -> None:
    if reason := tp_obstacle(config, layout.tp):
        sizes = [str(tp) for tp in range(1, config.attention.heads + 1) if not tp_obstacle(config, tp)]
        raise ConfigError(
            f"--tensor-parallel-size {layout.tp} is impossible: {reason}. These sizes work: {', '.join(sizes)}, "
            "each with any --data-parallel-size"
        )


def tp_obstacle(config: ModelConfig, tp: int) -> str | None:
    attention = config.attention
    if attention.heads % tp:
        return f"it does not divide the model's {attention.heads} attention heads"
    width = attention.head_dim if isinstance(attention, GroupedAttention) else attention.value_dim
    columns = attention.heads // tp * width
    projections = (f"model.layers.{layer}.self_attn.o_proj" for layer in range(config.layers))
    if tp > 1 and columns % SMALLEST_GROUP and any(config.quantization.format_of(p) != "dense" for p in projections):
        return f"it cuts the quantized o_proj every {columns} columns, which is no multiple of {SMALLEST_GROUP}"
    return None
