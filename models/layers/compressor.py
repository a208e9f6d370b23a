"""Compressors, which pool each few tokens into one entry, and into one index key."""

from torch import Tensor

from mlaserve.kernels.types import Activations, IndexCache, Pooling
from mlaserve.models.batch import Batch
from mlaserve.models.builder import Builder
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.rotary import shared_rotary
from mlaserve.models.specs import Compression, WindowedAttention


def _compressor(build: Builder, spec: Compression, module: str, dim: int) -> tuple[list[Matrix], Pooling]:
    """The matrices of its values and gates, and how those are pooled."""
    width = dim * spec.span // spec.ratio
    names = ("wkv", "wgate") if spec.span > 1 else ("wkv",)
    matrices = [Matrix(f"{module}.{name}", width, build.config.hidden_size) for name in names]
    bias = build.tensor(f"{module}.ape", spec.ratio, width) if spec.biased else None
    gain = build.vector(f"{module}.norm.weight", dim)
    return matrices, Pooling(spec.ratio, spec.span, bias, gain, build.config.norm_eps)


class Compressors:
    """Those of one layer. Its caller multiplies the `matrices`, which give `width` columns, and keeps their ring."""

    def __init__(self, build: Builder, attention: WindowedAttention, module: str) -> None:
        spec = attention.compression
        assert spec
        self.ops = build.ops
        self.dtype = build.dtype
        self.rotary = shared_rotary(build, attention.rope)
        self.matrices, self.entry_pooling = _compressor(build, spec, f"{module}.compressor", attention.dim)
        self._entry_width = sum(matrix.rows for matrix in self.matrices)

        self.key_pooling = None
        self.key_from_entry = None
        if attention.indexer and spec.keys_from_entries:
            dim = attention.indexer.dim
            self.key_from_entry = build.linear(Matrix(f"{module}.indexer.wk", dim, attention.dim))
            gain = build.vector(f"{module}.indexer.k_norm.weight", dim)
            self.key_pooling = Pooling(spec.ratio, 1, None, gain, build.config.norm_eps)
        elif attention.indexer:
            matrices, self.key_pooling = _compressor(build, spec, f"{module}.indexer.compressor", attention.indexer.dim)
            self.matrices += matrices
        self.width = sum(matrix.rows for matrix in self.matrices)

    def store(
        self, rows: Tensor, batch: Batch, ring: Tensor | None, entries: IndexCache, keys: IndexCache | None
    ) -> None:
        """Cache what the step's tokens close. `rows` is float32 [tokens, width]."""

        def pool(rows: Tensor, ring: Tensor | None, pooling: Pooling, cache: IndexCache, out: Tensor | None) -> None:
            self.ops.pool_entries(rows, ring, batch.places, pooling, self.rotary, cache, batch.page_size, out)

        entry_rows, key_rows = rows.tensor_split([self._entry_width], 1)
        entry_ring, key_ring = (None, None) if ring is None else ring.tensor_split([self._entry_width], 2)
        if self.key_from_entry:
            unrotated = rows.new_empty((len(rows), len(self.entry_pooling.gain)), dtype=self.dtype)
            pool(entry_rows, entry_ring, self.entry_pooling, entries, unrotated)
            key_rows, key_ring = self.key_from_entry(Activations(unrotated)), None
        else:
            pool(entry_rows, entry_ring, self.entry_pooling, entries, None)
        if self.key_pooling and keys:
            pool(key_rows, key_ring, self.key_pooling, keys, None)
