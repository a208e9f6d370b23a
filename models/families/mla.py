"""The keys of `config.json` for MLA, dense or sparse, which several families spell as DeepSeek does."""

from msgspec.structs import asdict, replace

from mlaserve.models.errors import ConfigError
from mlaserve.models.keys import Keys
from mlaserve.models.rope import read_rope
from mlaserve.models.specs import IndexerSpec, LatentAttention, MixerSpec, SparseLatentAttention

_MOST_TOP_K = 4096  # the top-k kernel holds several times as many scores in registers
_INDEX_NORM_EPS = 1e-6
_SPARSE_LAYER_TYPES = {"deepseek_sparse_attention", "indexed_attention"}  # two releases' names for one thing
_HAS_INDEXER = {"full": True, "F": True, "shared": False, "S": False}


def read_latent_attention(keys: Keys) -> tuple[LatentAttention, int]:
    """And the longest context."""
    keys.ignore("num_key_value_heads", "head_dim", "qk_head_dim")  # they follow from MLA's own sizes
    nope_dim = keys.size("qk_nope_head_dim")
    rope_dim = keys.size("qk_rope_head_dim")
    rope, gain, positions = read_rope(keys, rope_dim, keys.get(bool, "rope_interleave", default=True))
    attention = LatentAttention(
        heads=keys.size("num_attention_heads"),
        query_rank=keys.size("q_lora_rank", default=0, least=0) or None,
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=keys.size("v_head_dim"),
        rope=rope,
        softmax_scale=gain * (nope_dim + rope_dim) ** -0.5,
    )
    return attention, positions


def read_indexer(keys: Keys, attention: LatentAttention, adjacent_pairs: bool, rope_first: bool) -> IndexerSpec:
    """It rotates with the attention's frequencies, but need not pair the same elements."""
    keys.size("q_lora_rank")  # its queries come from the query's latent
    adjacent_pairs = keys.get(bool, "indexer_rope_interleave", default=adjacent_pairs)
    return IndexerSpec(
        heads=keys.size("index_n_heads"),
        dim=keys.size("index_head_dim", least=attention.rope.dim),
        rope=replace(attention.rope, adjacent_pairs=adjacent_pairs),
        rope_first=rope_first,
        norm_eps=_INDEX_NORM_EPS,
    )


def sparse(keys: Keys, attention: LatentAttention, indexer: IndexerSpec) -> SparseLatentAttention:
    if others := sorted(set(keys.get(list[str], "layer_types", default=[])) - _SPARSE_LAYER_TYPES):
        raise ConfigError(f"{keys.where}: layer_types holds {others}, and this model's layers must all be sparse")
    top_k = read_top_k(keys, "index_topk")
    return SparseLatentAttention(top_k, indexer, **asdict(attention))


def read_top_k(keys: Keys, key: str) -> int:
    top_k = keys.size(key)
    if top_k > _MOST_TOP_K:
        raise ConfigError(f"{keys.where}: {key} may be at most {_MOST_TOP_K}, not {top_k}")
    return top_k


def read_sparse_mixers(keys: Keys, attention: SparseLatentAttention, period: int = 1) -> list[MixerSpec]:
    """Each layer's: with an indexer, or sharing the choice of the last one. By default every `period`-th has one."""
    layers = keys.size("num_hidden_layers")
    period = keys.size("index_topk_freq", default=period)
    offset = keys.size("index_skip_topk_offset", default=2, least=0)
    keys.ignore("index_topk_pattern")  # where the list overrules it
    name = "indexer_types" if "indexer_types" in keys.values else "index_topk_pattern"
    kinds = keys.optional(list[str] | str, name)  # type: ignore[arg-type]
    if kinds is None:
        has_indexer = [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]
    elif len(kinds) < layers or not set(kinds) <= set(_HAS_INDEXER):
        raise ConfigError(f"{keys.where}: {name} needs 'full' or 'shared' (F or S) for each of {layers} layers")
    else:
        has_indexer = [_HAS_INDEXER[kind] for kind in kinds[:layers]]
    if not has_indexer[0]:
        raise ConfigError(f"{keys.where}: the first layer is to share an indexer, but there is none below it")
    return [attention if own else replace(attention, indexer=None) for own in has_indexer]
