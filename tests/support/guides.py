"""A stand-in for a grammar whose every mask depends on the last token, so that a late or stale one shows."""

from concurrent.futures import Future

import numpy as np
import torch

from mlaserve.server.ipc.messages import Constraint
from support.engines import random_prompts

VOCABULARY = 331
GUIDED_TOKENS = 12  # then the reply is free, as after a thinking budget


def allowed_after(reply):
    if len(reply) >= GUIDED_TOKENS:
        return np.ones(VOCABULARY, bool)
    return (np.arange(VOCABULARY) + sum(reply[-1:]) + len(reply)) % 7 == 0


class ChainGuide:
    def __init__(self):
        self.reply = []

    @property
    def active(self):
        return len(self.reply) < GUIDED_TOKENS

    def mask(self):
        return np.packbits(np.pad(allowed_after(self.reply), (0, -VOCABULARY % 32)), bitorder="little").tobytes()

    def advance(self, token):
        self.reply.append(token)


def start_chain_guide(sampling):
    (future := Future()).set_result(ChainGuide())
    return future


def assert_guided_and_free_replies_are_the_models(engine, model):
    """Requests join one by one, so that masks meet decode steps, short steps with chunks, and long ones."""
    ids = []
    for index, prompt in enumerate(random_prompts([5, 9, 30, 200, 3, 17])):
        ids.append(engine.submit(prompt, max_tokens=20, constraint=None if index % 2 else Constraint()))
        engine.advance()
    for index, reply in enumerate(engine.wait(ids)):
        assert reply.finish == "length"
        with torch.no_grad():
            logits = model(torch.tensor([reply.prompt + reply.tokens])).logits[0, len(reply.prompt) - 1 : -1]
        for count, (token, logprobs) in enumerate(zip(reply.tokens, logits.log_softmax(-1), strict=True)):
            allowed = torch.from_numpy(allowed_after(reply.tokens[:count]) | bool(index % 2))
            assert allowed[token] and logprobs[token] > logprobs[allowed].max() - 1e-3
            assert abs(reply.logprobs[count].value - logprobs[token]) < 1e-3
    engine.drain()
