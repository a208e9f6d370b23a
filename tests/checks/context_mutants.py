"""Faults under decode context parallelism: in its two kernels, and in who holds which token."""

from checks.kernel_mutants import mutant
from checks.model_mutants import around

from mlaserve.kernels import types as t
from mlaserve.kernels.reference.partials import message_parts
from mlaserve.models import turns
from mlaserve.models.layers import context_parallel
from mlaserve.server.runner import step

DEPLOYMENT = "tp2-dcp2"


@mutant("pack_partials", DEPLOYMENT)
def parts_carry_the_first_heads_log_sum_exp(run, out, lse, *rest):
    return run(out, lse[:, :1].expand_as(lse).contiguous(), *rest)


@mutant("merge_partials", DEPLOYMENT)
def parts_are_weighed_in_powers_of_two(run, message, out):
    message = message.clone()
    message_parts(message, out.shape[2])[1].mul_(0.693)
    run(message, out)


def a_rank_masks_by_its_own_positions(patch):
    def fault(original, blocks, block_tokens, group):
        own = original(blocks, block_tokens, group)
        own[:, t.POSITION] = (own[:, t.POSITION] - group.index).clamp(min=0)
        return own

    around(patch, context_parallel, "own_blocks", fault)


def a_rank_also_keeps_the_others_tokens(patch):
    def fault(original, batch, group):
        own = original(batch, group)
        return own._replace(own=own.own._replace(slots=batch.slots // group.size))

    around(patch, step, "with_own_tokens", fault)


def a_prompt_sees_only_the_first_ranks_context(patch):
    def fault(original, *arguments):
        context = original(*arguments)
        return context._replace(order=context.order % len(context.slots))

    around(patch, turns, "_own_context", fault)
