"""The class that runs each spec of `specs.py`."""

from collections.abc import Callable
from typing import Any

from mlaserve.models import hybrid_specs, specs
from mlaserve.models.builder import Builder
from mlaserve.models.layers.base import FeedForward, Mixer, Residual, Site
from mlaserve.models.layers.blocks import BlockNorm
from mlaserve.models.layers.context_parallel import dense_mla
from mlaserve.models.layers.gqa import Gqa
from mlaserve.models.layers.hyper import HyperNorm
from mlaserve.models.layers.kda import Kda
from mlaserve.models.layers.latent_moe import LatentMoe
from mlaserve.models.layers.mlp import dense_mlp
from mlaserve.models.layers.moe import Moe
from mlaserve.models.layers.norm import AddNorm
from mlaserve.models.layers.pooled import PooledMla
from mlaserve.models.layers.sparse import SparseMla
from mlaserve.models.layers.stream_mean import MeanNorm
from mlaserve.models.layers.windowed import Windowed

RESIDUALS: dict[type, Callable[[Builder, Any, Site], Residual]] = {
    specs.PreNorm: AddNorm,
    specs.HyperConnections: HyperNorm,
    hybrid_specs.AttentionResiduals: BlockNorm,
    hybrid_specs.StreamMean: MeanNorm,
}
MIXERS: dict[type, Callable[[Builder, Any, Site], Mixer]] = {
    specs.LatentAttention: dense_mla,
    specs.SparseLatentAttention: SparseMla,
    specs.WindowedAttention: Windowed,
    specs.GroupedAttention: Gqa,
    hybrid_specs.DeltaAttention: Kda,
    hybrid_specs.PooledLatentAttention: PooledMla,
}
FEED_FORWARDS: dict[type, Callable[[Builder, Any, Site], FeedForward]] = {
    specs.DenseMlp: dense_mlp,
    specs.Experts: Moe,
    specs.LatentExperts: LatentMoe,
}
