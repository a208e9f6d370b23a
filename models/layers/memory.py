"""An n-gram memory (Engram), which adds to the residual streams before a layer.

Its table is far too large for one GPU, so the hash heads are shared out over all ranks of all replicas.
"""

import numpy as np
import torch
from torch import Tensor

from mlaserve.kernels.types import Activations, NgramHashing, Streams
from mlaserve.models.batch import Batch
from mlaserve.models.builder import OUTPUT_GAIN, Builder
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import Matrix
from mlaserve.models.formats.table import row_table
from mlaserve.models.layers.base import Site
from mlaserve.models.layout import share
from mlaserve.models.specs import NgramMemory
from mlaserve.models.token_classes import token_classes


class Memory:
    """Shows its inputs "ids", "partial", "residual" and "weights"."""

    def __init__(self, build: Builder, spec: NgramMemory, site: Site) -> None:
        module = site.module
        hidden = build.config.hidden_size
        world = build.mesh.world
        self.ops = build.ops
        self.mesh = build.mesh
        self.show = site.show
        self.eps = build.config.norm_eps

        def on_device(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=build.device)

        offsets = np.cumsum([0, *spec.primes]).tolist()
        bound = max(np.iinfo(np.int64).max // spec.classes // 2, 1)  # so that no product overflows
        multipliers = 2 * np.random.default_rng(spec.seed).integers(0, bound, spec.longest, np.int64) + 1
        self.hashing = NgramHashing(
            classes=build.shared(NgramMemory, lambda: _classes(build, spec)),
            multipliers=on_device(multipliers),
            primes=on_device(spec.primes),
            offsets=on_device(offsets[:-1]),
            padding_id=spec.padding_id,
        )

        heads = share(len(spec.primes), world.size, world.index)
        self.heads = slice(heads.start, heads.stop)
        own_rows = range(offsets[heads.start], offsets[heads.stop])
        self.table = row_table(build, Matrix(f"{module}.embed", spec.rows, spec.dim, own_rows=own_rows))
        columns = range(heads.start * spec.dim, heads.stop * spec.dim)
        shape = (spec.streams + 1) * hidden, len(spec.primes) * spec.dim
        self.projection = build.linear(Matrix(f"{module}.wkv", *shape, own_columns=columns, gain=OUTPUT_GAIN))

        factors = [build.tensor(f"{module}.{name}_weight", spec.streams, hidden) for name in "qk"]
        self.weight = torch.empty_like(factors[0])

        def finish() -> None:
            if not self.weight.is_meta:
                torch.mul(factors[0], factors[1], out=self.weight)

        build.finishers.append(finish)

    def __call__(self, partial: Tensor, stream: Streams, batch: Batch, ring: Tensor) -> Tensor:
        """The streams' new values, with the last part's `partial` output in them."""
        self.show("ids", batch.ids)
        self.show("partial", partial)
        self.show("residual", stream.values)
        self.show("weights", stream.weights)
        mesh = self.mesh
        rows, classes = self.ops.hash_ngrams(batch.ids, ring, batch.places, self.hashing)
        self.ops.keep_rows(batch.places, [(classes, ring)])

        rows = mesh.dp.all_gather(rows)[:, self.heads]
        if rows.shape[1]:
            memory = self.projection(Activations(self.ops.read_rows(rows, self.table, partial.dtype)))
        else:  # more ranks than heads
            memory = partial.new_zeros(len(rows), self.projection.weight.rows)
        memory = mesh.tp.all_reduce(mesh.dp.reduce_scatter(memory))
        return self.ops.add_memory(mesh.tp.all_reduce(partial), stream, memory, self.weight, self.eps)


def _classes(build: Builder, spec: NgramMemory) -> Tensor:
    """From the tokenizer beside the weights. Random weights have none, and any classes will do for them."""
    vocabulary = build.config.vocab_size
    if build.device.type == "meta":
        return torch.empty(vocabulary, dtype=torch.int32, device=build.device)
    if build.headers is None:
        return torch.arange(vocabulary, dtype=torch.int32, device=build.device) % spec.classes
    folder = next(iter(build.headers.values())).path.parent
    classes = token_classes(folder, vocabulary)
    if max(classes) + 1 != spec.classes:
        raise ConfigError(
            f"the tokenizer in {folder} has {max(classes) + 1:,} classes of tokens, but engram_compressed_vocab_size "
            f"is {spec.classes:,}: it is not the one that the model was trained with"
        )
    return torch.tensor(classes, dtype=torch.int32, device=build.device)
