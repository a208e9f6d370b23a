"""GLM-4.7-Flash has DeepSeek-V3's layers, and GLM-5 has V3.2's. From 5.2 on, most of them share an indexer."""

from mlaserve.models.config import ModelConfig
from mlaserve.models.families.deepseek import read_sparse, read_v3
from mlaserve.models.keys import Keys


def read_flash(keys: Keys) -> ModelConfig:
    return read_v3(keys, dense_default=1)


def read_v5(keys: Keys) -> ModelConfig:
    return read_sparse(keys, adjacent_pairs=True, copies=False)
