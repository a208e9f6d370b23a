"""Faults in loading, sharding, collectives, graphs and configuration. Each is planted by `plant(monkeypatch)`."""

from dataclasses import replace
from typing import NamedTuple

import torch
from checks import faults

from mlaserve.kernels import packing
from mlaserve.kernels.formats import INT4
from mlaserve.models.builder import Builder
from mlaserve.models.families import mla as mla_keys
from mlaserve.models.formats import fp4, fp8, int4
from mlaserve.models.layers import gqa, mla, moe, norm, vocabulary
from mlaserve.models.mesh import RankGroup
from support.graphs import EagerGraphs


class ModelMutant(NamedTuple):
    family: str
    deployment: str  # a key of `mutation.DEPLOYMENTS`
    plant: object


MUTANTS = {}


def mutant(family, deployment):
    def register(plant):
        MUTANTS[plant.__name__] = ModelMutant(family, deployment, plant)
        return plant

    return register


def around(patch, owner, name, fault):
    """`fault(original, *arguments)` takes the place of a function or a method."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments, **options: fault(original, *arguments, **options))


def altering(patch, form, suffix, change, modules=""):
    """What is read from the tensors `modules*.suffix` passes through `change`."""

    def pieces(original, self, matrix, *rest):
        for piece in original(self, matrix, *rest):
            hit = piece.stored.name.endswith(suffix) and modules in matrix.module
            yield piece._replace(put=lambda values, put=piece.put: put(change(values))) if hit else piece

    around(patch, form, "pieces", pieces)


# Loading


@mutant("loading", "fp8")
def fnuz_without_doubled_scales(patch):
    around(patch, packing, "to_fnuz", lambda convert, weight: convert(replace(weight, scale=weight.scale / 2)))


@mutant("loading", "fp8")
def fnuz_keeps_negative_zero(patch):
    def convert(weight):
        weight.data.view(torch.uint8)[:, 5, 3] = 0x80
        return replace(weight, data=weight.data.view(torch.float8_e4m3fnuz), scale=weight.scale * 2)

    patch.setattr(packing, "to_fnuz", convert)


@mutant("loading", "fp8")
def every_experts_scale_is_loaded_12_percent_off(patch):
    altering(patch, fp8.BlockFp8, "weight_scale_inv", lambda scales: scales * 1.12, ".experts.")


@mutant("loading", "fp8")
def one_projections_scales_are_reversed(patch):
    altering(patch, fp8.BlockFp8, "weight_scale_inv", lambda scales: scales.flip(0), "layers.1.self_attn.q_b_proj")


@mutant("loading", "int4")
def one_layers_nibbles_change_places(patch):
    def swapped(words):
        return (words & 0x0F0F0F0F) << 4 | words >> 4 & 0x0F0F0F0F

    altering(patch, int4.Int4, "weight_packed", swapped, "layers.1.")


@mutant("loading", "int4")
def nibbles_are_marked_as_shuffled_but_are_not(patch):
    def prepare(original, self, weight, dtype):
        return replace(weight, shuffled=True) if weight.format is INT4 else original(self, weight, dtype)

    around(patch, faults.ChipLikeOps, "prepare", prepare)


@mutant("loading", "mxfp4")
def one_layers_exponents_have_the_wrong_bias(patch):
    altering(patch, fp4.Mxfp4, "weight_scale", lambda exponents: exponents + 1, "layers.1.")


@mutant("loading", "mxfp4")
def the_last_experts_last_rows_are_not_read(patch):
    def cut_short(pairs):
        return torch.cat([pairs[:-16], torch.zeros_like(pairs[-16:])])

    altering(patch, fp4.Mxfp4, "down_proj.weight", cut_short, ".experts.15.")


@mutant("loading", "bf16")
def one_norm_is_left_at_one(patch):
    def finish(original, self):
        self.vectors["model.layers.1.post_attention_layernorm.weight"].fill_(1)
        original(self)

    around(patch, Builder, "finish", finish)


@mutant("loading", "bf16")
def experts_gate_and_up_are_joined_in_the_wrong_order(patch):
    around(patch, moe, "gate_up_parts", lambda parts, *arguments: parts(*arguments)[::-1])


# Sharding


@mutant("sharding", "tp2")
def both_ranks_take_the_first_heads(patch):
    around(patch, mla, "share", lambda share, size, parts, index: share(size, parts, 0))


@mutant("sharding", "tp2")
def output_columns_belong_to_the_other_ranks_heads(patch):
    def matrix(original, module, rows, columns, **options):
        if module.endswith("o_proj"):
            own = options["own_columns"]
            options["own_columns"] = range(columns - own.stop, columns - own.start)
        return original(module, rows, columns, **options)

    around(patch, mla, "Matrix", matrix)


@mutant("sharding", "gqa-tp2")
def every_rank_takes_the_first_kv_head(patch):
    def matrix(original, module, rows, columns, **options):
        if module.endswith("k_proj"):
            options["own_rows"] = range(len(options["own_rows"]))
        return original(module, rows, columns, **options)

    around(patch, gqa, "Matrix", matrix)


@mutant("sharding", "tp2")
def the_ranks_leave_a_gap_in_every_mlp(patch):
    def width_share(original, self, width, group, module):
        units = original(self, width, group, module)
        return units[:-16] if group.index == 0 else units

    around(patch, Builder, "width_share", width_share)


@mutant("sharding", "tp2-ep")
def every_rank_adds_the_shared_expert(patch):
    around(patch, moe, "Mlp", lambda mlp, build, name, width, _, limit: mlp(build, name, width, RankGroup(), limit))


@mutant("sharding", "tp2-ep")
def a_ranks_experts_are_numbered_from_zero(patch):
    around(patch, moe, "ExpertWeights", lambda held, *fields, **named: held(*fields, **named)._replace(first=0))


@mutant("sharding", "tp2")
def the_vocabularys_sections_change_places(patch):
    around(patch, vocabulary.Vocabulary, "gathered", lambda gather, self, x: gather(self, x).roll(self.section, 1))


@mutant("sharding", "tp2")
def a_norm_forgets_its_all_reduce(patch):
    def build(original, self, *arguments):
        original(self, *arguments)
        self.tp = RankGroup()

    around(patch, norm.AddNorm, "__init__", build)


# Collectives


@mutant("collectives", "tp2")
def all_reduce_loses_the_last_rank(patch):
    around(patch, RankGroup, "all_reduce", lambda run, self, x: run(self, x * 0 if self.handle and self.index else x))


@mutant("collectives", "tp2")
def all_reduce_loses_the_end_of_long_messages(patch):
    def lossy(run, self, x):
        out = run(self, x)
        if self.handle:
            out[100:] = 0
        return out

    around(patch, RankGroup, "all_reduce", lossy)


@mutant("collectives", "dp2")
def all_gather_joins_in_reverse(patch):
    around(patch, RankGroup, "all_gather", lambda run, self, x: torch.cat(run(self, x).chunk(self.size)[::-1]))


@mutant("collectives", "dp2")
def reduce_scatter_averages(patch):
    around(patch, RankGroup, "reduce_scatter", lambda run, self, x: run(self, x) / self.size)


@mutant("collectives", "dp2-a2a")
def all_to_all_keeps_a_ranks_own_data(patch):
    patch.setattr(RankGroup, "all_to_all", lambda self, x, out: out.copy_(x))


@mutant("collectives", "tp2")
def broadcast_does_nothing(patch):
    patch.setattr(RankGroup, "broadcast", lambda self, x: x)


# Graphs


@mutant("graphs", "bf16")
def a_graph_reads_stale_rows(patch):
    faults.use_eager_graphs(patch, "rows")


@mutant("graphs", "dp2-tp2")
def a_graphs_sums_are_10_percent_off_among_four_ranks(patch):
    def replay(original, self, shape):
        outputs = original(self, shape)
        outputs.logits.mul_(1.1)
        return outputs

    faults.use_eager_graphs(patch)
    around(patch, EagerGraphs, "replay", replay)


# Configuration, which only `verify` reads a second time


@mutant("configuration", "bf16")
def the_softmax_scale_lacks_yarns_factor(patch):
    around(patch, mla_keys, "read_rope", lambda read, *arguments: (read(*arguments)[0], 1.0, read(*arguments)[2]))


@mutant("configuration", "bf16")
def rotary_pairs_are_taken_from_the_two_halves(patch):
    around(patch, mla_keys, "read_rope", lambda read, keys, dim, adjacent: read(keys, dim, False))
