"""The published models at full size, against the totals and constants that their publishers give."""

import math

import pytest
import torch

from mlaserve.kernels.ops import Ops
from mlaserve.models.builder import Builder
from mlaserve.models.formats.base import ITEM_BYTES
from mlaserve.models.layout import Layout
from mlaserve.models.loader import META, expected_tensors, stored_bytes
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.models.model import Model
from mlaserve.models.state import StateSettings
from support.published import published

GIB = 2**30


def gib(value, within=0.005):
    return pytest.approx(value * GIB, abs=within * GIB)


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [
        ("DeepSeek-V2-Lite-Chat", 5_291, gib(29.26)),
        ("DeepSeek-V3", 91_991, 688_574_839_360),
        ("DeepSeek-R1-0528-MXFP4-Preview", 90_910, gib(376, within=1)),  # published only as "about"
        ("Kimi-K2-Instruct", 139_644 - 61, gib(958.49)),  # less an `inv_freq` in each layer, which is skipped
        ("Kimi-K2.5", 208_215, None),
        ("GLM-4.7-Flash", 9_703, gib(58.15)),
        ("Hy3-preview", 47_138, 597_572_342_272),
    ],
)
def test_expected_tensors_add_up_to_the_published_totals(name, count, size):
    config = published(name)
    tensors = expected_tensors(config, draft=bool(config.drafter)).values()
    assert len(tensors) == count
    assert size is None or sum(math.prod(stored.shape) * ITEM_BYTES[stored.dtypes[0]] for stored in tensors) == size


@pytest.mark.parametrize(
    ("name", "scale", "ramp"),
    [
        ("DeepSeek-V2-Lite", 0.114721, (10, 23)),
        ("DeepSeek-R1", 0.135234, (10, 23)),
        ("Kimi-K2-Instruct", 0.130861, (19, 20)),
        ("Kimi-K2-Thinking", 0.144680, (19, 20)),
        ("Kimi-K2.5", 0.144680, (8, 20)),
        ("Moonlight-16B-A3B-Instruct", 0.072169, None),
        ("GLM-4.7-Flash", 0.0625, None),
        ("Hy3-preview", 0.088388, None),
    ],
)
def test_softmax_scales_and_yarn_ramps(name, scale, ramp):
    attention = published(name).layers[0].mixer
    divisors = attention.rope.divisors
    assert attention.softmax_scale == pytest.approx(scale, abs=1e-6)
    assert attention.rope.magnitude == 1
    assert attention.rope.adjacent_pairs == (name != "Hy3-preview")
    assert (divisors.count(1) - 1, divisors.index(divisors[-1])) == ramp if ramp else set(divisors) == {1}


def test_only_v31_rounds_its_activation_scales():
    rounds = [published(f"DeepSeek-{name}").quantization.power_of_two_scales for name in ("V3", "V3.1")]
    assert rounds == [False, True]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("DeepSeek-V3", Layout(8)),
        ("DeepSeek-V3", Layout(8, 4)),  # 64 units of an expert a rank: half a block
        ("Kimi-K2-Thinking", Layout(4, 2)),
        ("DeepSeek-R1-0528-MXFP4-Preview", Layout(4)),
        ("DeepSeek-R1-0528-MXFP4-Preview", Layout(8, 2, expert_parallel=True)),
    ],
)
def test_weights_stay_packed_on_a_gpu(name, layout, arch):
    """Within 3% of the stored bytes that the rank reads, leaving out the absorbed kv_b_proj."""
    from mlaserve.kernels.gpu.ops import GpuOps
    from mlaserve.kernels.gpu.runtime import Runtime
    from mlaserve.kernels.target import TARGETS
    from mlaserve.kernels.tuning import Tuning

    config, ops = published(name, num_hidden_layers=5), GpuOps(Runtime(TARGETS[arch], Tuning(arch)))
    build = Builder(config, unconnected_mesh(layout), ops, META, torch.bfloat16)
    model = Model(build, drafting=False)
    stored = stored_bytes(build, [p for p in build.pieces() if p.put and "kv_b_proj" not in p.stored.name])
    build.finish()
    held = sum(tensor.nbytes for tensor in tensors_in(model, set()))
    absorbed = sum(layer.mixer.core.latent_up.weight.nbytes for layer in model.layers)
    assert stored <= held - absorbed <= 1.03 * stored
    assert model.weight_bytes == pytest.approx(held, rel=1e-3)


def tensors_in(thing, seen):
    """Every tensor that can be reached from `thing`, once."""
    if id(thing) in seen or isinstance(thing, Ops):
        return
    seen.add(id(thing))
    if isinstance(thing, torch.Tensor):
        yield thing
    else:
        for part in thing if isinstance(thing, list | tuple) else getattr(thing, "__dict__", {}).values():
            yield from tensors_in(part, seen)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Hy3-preview"])
def test_fp8_kv_holds_at_least_1_7_times_the_tokens(name):
    config = published(name)
    plain, fp8 = (config.state_layout(StateSettings(8, "bfloat16", fp8, 64, 0)).page_bytes for fp8 in (False, True))
    assert plain >= 1.7 * fp8


@pytest.mark.parametrize(
    ("name", "indexers", "plain", "fp8"),
    [
        ("DeepSeek-V3.2", range(61), 78_324, 43_188),
        ("GLM-5", range(78), 100_152, 55_224),
        ("GLM-5.2", [0, 1, *range(2, 78, 4)], 92_628, 47_700),
        ("Hy4-preview", [0, *range(1, 78, 4)], 92_628, 47_700),
    ],
)
def test_sparse_models_indexers_and_bytes_per_token(name, indexers, plain, fp8):
    config = published(name)
    assert [index for index, layer in enumerate(config.layers) if layer.mixer.indexer] == list(indexers)
    sizes = [config.state_layout(StateSettings(8, "bfloat16", fp8, 64, 0)).page_bytes // 64 for fp8 in (False, True)]
    assert sizes == [plain, fp8 + 8 * len(config.layers)]  # our FP8 latents have two scales each
