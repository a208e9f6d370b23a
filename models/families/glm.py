"""GLM-4.7-Flash: DeepSeek-V3's layers, of which the first is dense unless the config says otherwise."""

from mlaserve.models.config import ModelConfig
from mlaserve.models.families.deepseek import read_v3
from mlaserve.models.keys import Keys


def read_flash(keys: Keys) -> ModelConfig:
    return read_v3(keys, dense_default=1)
