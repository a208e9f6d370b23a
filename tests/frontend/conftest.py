"""One tiny checkpoint, and one real server of it, for all the tests that only send requests."""

import pytest

from frontend.families import FAMILIES
from support.server import serve
from support.tokenizers import write_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder, and the same model in transformers."""
    from support.checkpoints import write_checkpoint

    folder = tmp_path_factory.mktemp("checkpoint")
    model = write_checkpoint(folder, "deepseek_v3")
    # Byte-level, but labelled as DeepSeek labels its own.
    write_tokenizer(
        folder, FAMILIES["kimi_k2"].markers, FAMILIES["kimi_k2"].template, tokenizer_class="LlamaTokenizerFast"
    )
    return folder, model


@pytest.fixture(scope="session")
def live(tiny):
    flags = ["--device", "cpu", "--dtype", "float32", "--served-model-name", "tiny", "--reasoning-parser", "kimi_k2"]
    with serve(tiny[0], *flags, "--block-size", 16, "--enable-log-requests") as server:
        yield server
