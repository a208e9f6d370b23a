"""The test model's problems, put to a running engine."""

from tokenizers import Tokenizer

from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import Sampling, Submit
from mlaserve.server.testmodel import FOLDER
from mlaserve.server.testmodel.problems import MAX_REPLY_TOKENS, Problem


def count_solved(engine: Engine, problems: list[Problem]) -> int:
    """All at once, greedily. A request that fails counts as wrong."""
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    sampling = Sampling(max_tokens=MAX_REPLY_TOKENS, stop_token_ids=engine.model.eos_token_ids, temperature=0.0)
    for index, problem in enumerate(problems):
        engine.send(Submit(index, tokenizer.encode(problem.prompt).ids, sampling))
    replies: list[list[int]] = [[] for _ in problems]
    running = len(problems)
    while running:
        update = engine.receive()
        for output in update.outputs if update else ():
            replies[output.id] += output.tokens
            running -= output.finish is not None
    return sum(map(Problem.is_solved_by, problems, tokenizer.decode_batch(replies)))
