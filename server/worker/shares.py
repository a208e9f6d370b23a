"""Lets a replica's ranks sample from their shares of the vocabulary, once that has drawn the right tokens."""

import logging

from mlaserve.kernels.reference.sampling import Share
from mlaserve.server.checks.shares import shares_sample_alike
from mlaserve.server.ipc.wire import Agree
from mlaserve.server.runner.runner import Runner

logger = logging.getLogger(__name__)


def sample_from_shares(runner: Runner, agree: Agree) -> None:
    """Call on every rank, just before the graphs are captured: what sizes or checks a step has to see all logits."""
    tp = runner.model.mesh.tp
    vocabulary = runner.model.vocabulary
    some_rank_has_none = (tp.size - 1) * vocabulary.section >= runner.model.config.vocab_size
    if tp.handle is None or some_rank_has_none:
        return
    if agree(int(shares_sample_alike(runner))):
        runner.step.share = Share(vocabulary.own.start, vocabulary.section, tp.all_gather)
    else:
        logger.error("sampling from shares of the vocabulary drew wrong tokens, so every step gathers all logits")
