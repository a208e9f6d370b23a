"""DeepSeek-V4.1's text model: V4 with entries that layers share, a choice in two levels, and an n-gram memory."""

import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from mlaserve.models.config import LayerSpec, ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import deepseek_v4 as v4
from mlaserve.models.families.common import read_text_model
from mlaserve.models.families.mla import read_top_k
from mlaserve.models.keys import Keys
from mlaserve.models.specs import Candidates, Compression, NgramMemory, WindowedAttention

_VISION_TENSORS = ("vision.", "aligner.", "image_")
_SEED_PER_LAYER = 10007
_MOST_TABLE_ROWS = 2**31 - 1  # they are int32
_MOST_CLASSES = 2**24  # a ring holds them as float32


def read(keys: Keys) -> ModelConfig:
    """With the text model's keys under `text_config`, or at the top level."""
    if "text_config" in keys.values:
        config = read_text_model(keys, "deepseek_v41", _read_text, ("vision_config", "image_token_id"))
    else:
        config = _read_text(keys)
    return replace(config, names=replace(config.names, foreign=_VISION_TENSORS, image_router_bias="ffn.gate.bias_vl"))


def _read_text(keys: Keys) -> ModelConfig:
    window_only, attention, positions = v4.read_attention(keys, query_norm=False)
    residual = v4.read_residual(keys, delayed=True)
    experts = v4.read_experts(keys)
    memories = _read_memories(keys, residual.streams)
    layers = [
        LayerSpec(residual, mixer or window_only, experts, memories.get(index))
        for index, mixer in enumerate(_read_mixers(keys, attention))
    ]

    drafter = None
    if (stages := keys.size("num_nextn_predict_layers", default=0, least=0)) and "dspark_block_size" in keys.values:
        count = keys.size("dspark_n_routed_experts", default=experts.count)
        top_k = keys.size("dspark_num_experts_per_tok", default=experts.top_k)
        stage = LayerSpec(residual, window_only, replace(experts, count=count, top_k=top_k))
        drafter = v4.read_dspark(keys, [stage] * stages, v4.last_norm(residual), ("embed", "head"), of_outputs=False)
    else:
        keys.ignore(*(key for key in keys.values if key.startswith("dspark_")))
    return v4.assemble(keys, layers, v4.last_norm(residual), positions, drafter, "deepseek_v41")


def _read_mixers(keys: Keys, attention: WindowedAttention) -> Iterator[WindowedAttention | None]:
    """A layer reads the entries of the nearest source, and the choice of the nearest indexer. None: no entries."""
    ratios = v4.read_ratios(keys, (0, 1, 2))
    sources = keys.get(list[int], "kv_source_layer_ids")
    indexing = keys.get(list[int], "index_source_layer_ids")
    selection = v4.read_selection(keys, attention)
    ranking, candidates = _read_candidates(keys, selection.top_k)
    if not set(sources) <= set(indexing):
        raise ConfigError(f"{keys.where}: each of kv_source_layer_ids must be in index_source_layer_ids too")
    if candidates and (ranking not in indexing or any(ranking < source < len(ratios) for source in sources)):
        raise ConfigError(
            f"{keys.where}: candidate_source_layer_id needs an indexer, and no source of entries after it"
        )

    for index, ratio in enumerate(ratios):
        source = max((source for source in sources if 0 <= source <= index), default=None)
        if not ratio and index not in indexing:
            yield None
            continue
        if source is None or not ratio or ratios[source] != ratio:
            raise ConfigError(f"{keys.where}: layer {index} has ratio {ratio}, and no source of such entries before it")
        own = replace(selection, indexer=None)
        if index in indexing:
            among = replace(candidates, ranks=index == ranking) if candidates and index >= ranking else None
            own = replace(selection, candidates=among)
        compression = Compression(ratio, keys_from_entries=True, source=source, owns=index == source)
        yield replace(attention, compression=compression, selection=own)


def _read_candidates(keys: Keys, top_k: int) -> tuple[int, Candidates | None]:
    """And the layer that ranks them."""
    ranking = keys.get(int, "candidate_source_layer_id", default=-1)
    if not 0 <= ranking < keys.size("num_hidden_layers"):
        keys.ignore("candidate_block_size", "candidate_topk_blocks")
        return ranking, None
    keys.require("candidate_block_size", 2, 4, 8)  # so that every page holds whole blocks
    candidates = Candidates(keys.size("candidate_block_size"), read_top_k(keys, "candidate_topk_blocks"))
    if (candidates.count - 1) * candidates.size < top_k:
        raise ConfigError(f"{keys.where}: candidate_topk_blocks leaves fewer entries than index_topk")
    return ranking, candidates


def _read_memories(keys: Keys, streams: int) -> dict[int, NgramMemory]:
    """By layer. Each head of each takes the next prime as its number of rows."""
    layers = keys.get(list[int], "engram_layer_ids", default=[])
    if not layers:
        keys.ignore(*(key for key in keys.values if key.startswith("engram_")))
        return {}
    sizes = keys.get(list[int], "engram_num_embeddings")
    if len(sizes) != len(layers) or min(layers) < 1 or max(sizes) > _MOST_TABLE_ROWS:
        raise ConfigError(
            f"{keys.where}: engram_layer_ids start at 1, and each needs engram_num_embeddings below 2**31"
        )
    longest = keys.size("engram_max_ngram_size", least=2)
    heads = (longest - 1) * keys.size("engram_n_heads")
    least_rows = keys.size("engram_vocab_size", least=2)
    classes = keys.size("engram_compressed_vocab_size")
    if classes > _MOST_CLASSES or heads * least_rows > min(sizes):
        raise ConfigError(
            f"{keys.where}: engram_vocab_size or engram_compressed_vocab_size is too large for the tables"
        )

    primes = (n for n in itertools.count(least_rows) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    memories = {}
    for layer, rows in zip(layers, sizes, strict=True):
        own = tuple(itertools.islice(primes, heads))
        if sum(own) > rows:
            raise ConfigError(f"{keys.where}: engram_num_embeddings must be at least {sum(own)} for layer {layer}")
        memories[layer] = NgramMemory(
            streams=streams,
            longest=longest,
            primes=own,
            rows=rows,
            dim=keys.size("engram_head_dim"),
            classes=classes,
            padding_id=v4.read_token_id(keys, "engram_pad_token_id"),
            seed=_SEED_PER_LAYER * layer,
        )
    return memories
