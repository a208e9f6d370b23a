"""Measure what one constrained request costs all the others.

    python scripts/bench_constrained.py r1-slice

The engine runs in its own processes, on random weights and without HTTP. Rounds with no constrained client alternate
with rounds in which one client's replies follow a JSON schema. In a round, each client sends two requests in turn.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import make_checkpoint
import numpy as np
from msgspec.structs import replace

from mlaserve.server.config import make_config
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import Constraint, Sampling, Submit
from mlaserve.server.text.tokenizer import load_tokenizer

REQUESTS_PER_CLIENT = 2
PAGE = 64
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
# One record a line and no last one, so that a constrained reply is as long as the others.
GRAMMAR = f'start: (record "\\n")+\nrecord: %json {json.dumps(RECORD)}'


class Clients:
    def __init__(self, engine: Engine, count: int, input_len: int) -> None:
        self._engine = engine
        self._count = count
        self._input_len = input_len
        self._pieces = load_tokenizer(engine.folder).pieces
        self._ids = itertools.count()
        self._random = np.random.default_rng(0)

    def round(self, output_len: int, constrained: bool) -> float:
        """Output tokens a second."""
        free = Sampling(max_tokens=output_len)
        first = replace(free, constraint=Constraint(grammar=GRAMMAR)) if constrained else free
        running: dict[int, tuple[Sampling, int]] = {}  # by id, with how many more its client will send
        replies: dict[int, list[int]] = {}

        def send(sampling: Sampling, more: int) -> None:
            prompt = self._random.integers(len(self._pieces), size=self._input_len).tolist()
            request = next(self._ids)
            running[request] = sampling, more
            replies[request] = []
            self._engine.send(Submit(request, prompt, sampling))

        started = time.perf_counter()
        for sampling in [first, *[free] * (self._count - 1)]:
            send(sampling, REQUESTS_PER_CLIENT - 1)
        while running:
            update = self._engine.receive()
            assert update
            for output in update.outputs:
                if output.error:
                    raise SystemExit(f"error: a request failed: {output.error}")
                replies[output.id] += output.tokens
                if output.finish:
                    sampling, more = running.pop(output.id)
                    if sampling.constraint:
                        self._check(replies[output.id])
                    if more:
                        send(sampling, more - 1)
        return sum(map(len, replies.values())) / (time.perf_counter() - started)

    def _check(self, reply: list[int]) -> None:
        text = b"".join(self._pieces[token] for token in reply)
        *lines, unfinished = text.split(b"\n")
        opening = b'{"name":"'
        begins_well = opening.startswith(unfinished[: len(opening)])
        if not (begins_well and all(list(json.loads(line)) == RECORD["required"] for line in lines)):
            raise SystemExit(f"error: a reply broke its grammar: {text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    parser.add_argument("--tiny", action="store_true", help="a model of a few MB, for a CPU")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--input-len", type=int, default=1024)
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2, help="of each kind (2)")
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    args = parser.parse_args()
    pages = -(-(args.input_len + args.output_len) // PAGE)
    with tempfile.TemporaryDirectory() as folder:
        sizes = make_checkpoint.preset_config(args.preset, None, bool(args.drafts), args.tiny)
        make_checkpoint.write_config(Path(folder), sizes, make_checkpoint.PRESETS[args.preset][1])
        make_checkpoint.write_tokenizer(Path(folder), sizes)
        config = make_config(
            model=folder,
            load_format="dummy",
            self_check=False,
            block_size=PAGE,
            max_model_len=pages * PAGE,
            max_num_seqs=args.clients,
            num_gpu_blocks_override=2 * args.clients * pages,
            num_speculative_tokens=args.drafts,
            data_parallel_size=args.data_parallel_size,
        )
        with Engine(config) as engine:
            clients = Clients(engine, args.clients, args.input_len)
            engine.wait_ready()
            clients.round(min(args.output_len, 8), constrained=True)  # warms up, and compiles the grammar
            rates = [[clients.round(args.output_len, kind) for kind in (False, True)] for _ in range(args.rounds)]
    free, constrained = np.mean(rates, axis=0)
    print(f"none of {args.clients} clients constrained: {free:9.1f} output tokens/s")
    print(f" one of {args.clients} clients constrained: {constrained:9.1f} output tokens/s")
    print(f"ratio: {constrained / free:.3f}")


if __name__ == "__main__":
    main()
