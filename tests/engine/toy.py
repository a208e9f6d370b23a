"""A family that exists only here, with a windowed mixer and a recurrent one, and the same model written plainly.

Both mixers work channel by channel, between two projections. They loop over the tokens, which will do on a CPU.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from mlaserve.kernels.types import Activations
from mlaserve.models.config import LayerSpec
from mlaserve.models.families import FAMILIES, read_config
from mlaserve.models.families.common import read_model, read_mtp
from mlaserve.models.formats.base import Matrix
from mlaserve.models.layers.base import Mixer
from mlaserve.models.layout import share
from mlaserve.models.loader import expected_tensors
from mlaserve.models.parts import MIXERS
from mlaserve.models.rope import read_rope
from mlaserve.models.specs import DenseMlp, GroupedAttention, MixerSpec, PreNorm
from mlaserve.models.state import Buffer, Recurrent, Window
from mlaserve.server.checks.own_definition import PLAIN_MIXERS

HIDDEN = 32
VOCABULARY = 12  # so that random drafts are often right
TAPS = (1.0, -0.8, 0.7, 0.6, -0.5)  # of the window, from the current token back
DECAY = 0.97  # slow, so that a wrong state shows for long
EPS = 1e-6
THETA = 1e4


class ChannelSpec(MixerSpec, frozen=True):
    def tp_obstacle(self, tp, quantized):
        return "it does not divide the channels" if HIDDEN % tp else None

    def working_elements(self, tokens, tp):
        return 2 * tokens * HIDDEN // tp


class ConvolutionSpec(ChannelSpec, frozen=True):
    def state(self, settings):
        return (Window((Buffer((HIDDEN // settings.tp,), settings.dtype),), len(TAPS)),)


class DecaySpec(ChannelSpec, frozen=True):
    def state(self, settings):
        """The state after each token of a decode row, by position."""
        return (Recurrent((Buffer((1 + settings.drafts, HIDDEN // settings.tp), "float32"),)),)


class ChannelMixer(Mixer):
    def __init__(self, build, spec, site):
        own = share(HIDDEN, build.mesh.tp.size, build.mesh.tp.index)
        self.inward = build.linear(Matrix(f"{site.module}.in_proj", HIDDEN, HIDDEN, own_rows=own))
        self.outward = build.linear(Matrix(f"{site.module}.o_proj", HIDDEN, HIDDEN, own_columns=own))

    @property
    def first_weight(self):
        return self.inward.weight

    def bind(self, states):
        return states[0][0]

    def __call__(self, x, batch, cache):
        inputs = self.inward(x)
        mixed = torch.zeros_like(inputs)
        for index in (batch.slots >= 0).nonzero().flatten().tolist():
            slot = cache[int(batch.state_slots[batch.rows[index]])]
            mixed[index] = self.step(slot, int(batch.positions[index]), inputs[index])
        return self.outward(Activations(mixed))


class Convolution(ChannelMixer):
    def step(self, ring, position, value):
        ring[position % len(ring)] = value
        return sum(tap * ring[(position - back) % len(ring)] for back, tap in enumerate(TAPS[: position + 1]))


class Decay(ChannelMixer):
    def step(self, states, position, value):
        state = DECAY * states[(position - 1) % len(states)] + value
        states[position % len(states)] = state
        return state.tanh()


def read(keys):
    rope, _, positions = read_rope(keys, HIDDEN // 2, adjacent_pairs=False)
    mixers = {
        "window": ConvolutionSpec(),
        "recurrent": DecaySpec(),
        "attention": GroupedAttention(2, 2, rope, (HIDDEN // 2) ** -0.5, qk_norm=False),
    }
    layers = {kind: LayerSpec(PreNorm(), mixer, DenseMlp(HIDDEN)) for kind, mixer in mixers.items()}
    drafter = read_mtp(keys, layers[keys.get(str, "draft_mixer")], copies=False)
    return read_model(keys, [layers[kind] for kind in keys.get(list[str], "mixers")], positions, drafter)


def convolved(x):
    """[..., tokens, channels], like the next."""
    tokens = x.shape[-2]
    return sum(tap * F.pad(x, (0, 0, back, 0))[..., :tokens, :] for back, tap in enumerate(TAPS))


def decayed(x):
    positions = torch.arange(x.shape[-2])
    return ((DECAY ** (positions[:, None] - positions).clamp(min=0)).tril().to(x.dtype) @ x).tanh()


def register(monkeypatch):
    def for_self_check(mix):
        return lambda spec, reference, module, x, seen: mix(reference.linear(f"{module}.in_proj", x))

    monkeypatch.setitem(FAMILIES, "toy", read)
    for spec, mixer, mix in ((ConvolutionSpec, Convolution, convolved), (DecaySpec, Decay, decayed)):
        monkeypatch.setitem(MIXERS, spec, mixer)
        monkeypatch.setitem(PLAIN_MIXERS, spec, for_self_check(mix))


class Toy:
    """A checkpoint in `folder`."""

    def __init__(self, folder, mixers=("window", "attention", "recurrent", "window"), draft_mixer="window"):
        self.folder = folder
        self.mixers = mixers
        config = {"model_type": "toy", "mixers": mixers, "draft_mixer": draft_mixer, "num_nextn_predict_layers": 1}
        config |= {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "rms_norm_eps": EPS, "dtype": "float32"}
        config |= {"max_position_embeddings": 8192, "rope_theta": THETA}
        (folder / "config.json").write_text(json.dumps(config))
        generator = torch.Generator().manual_seed(0)
        self.weights = {}
        for name, stored in expected_tensors(read_config(folder), draft=True).items():
            noise = torch.randn(stored.shape, generator=generator)
            self.weights[name] = 1 + 0.1 * noise if noise.dim() == 1 else noise / stored.shape[1] ** 0.5
        save_file(self.weights, folder / "model.safetensors")

    def logprobs(self, tokens):
        """[tokens, vocabulary], of the whole sequence at once, without any state."""
        x = self.weights["model.embed_tokens.weight"][tokens]
        for index, kind in enumerate(self.mixers):
            layer = f"model.layers.{index}"
            x = x + self._mixer(kind, f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
            x = x + self._linear(f"{layer}.mlp.down_proj", F.silu(gate) * up)
        return self._linear("lm_head", self._norm("model.norm", x)).log_softmax(-1)

    def _mixer(self, kind, module, x):
        if kind == "attention":
            q, k, v = (self._linear(f"{module}.{name}_proj", x).unflatten(1, (2, -1)).transpose(0, 1) for name in "qkv")
            mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True).transpose(0, 1).flatten(1)
        else:
            mixed = (convolved if kind == "window" else decayed)(self._linear(f"{module}.in_proj", x))
        return self._linear(f"{module}.o_proj", mixed)

    def _linear(self, module, x):
        return x @ self.weights[f"{module}.weight"].T

    def _norm(self, module, x):
        return F.rms_norm(x, (HIDDEN,), self.weights[f"{module}.weight"], EPS)


def rotated(x):
    first, second = x.chunk(2, -1)
    half = first.shape[-1]
    angles = torch.arange(x.shape[1])[:, None] * THETA ** (-torch.arange(half) / half)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)
