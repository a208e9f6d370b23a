"""A slice of a published model at its real widths, over HTTP."""

import random
import statistics
import subprocess
import sys
import time

import make_checkpoint
import pytest

from support.server import serve

pytestmark = pytest.mark.gpu
TOKENS = 100_000
FLAGS = "--kv-cache-dtype fp8 --max-model-len 100K --max-num-seqs 32 --num-gpu-blocks-override 2000"


def complete(server, prompt, max_tokens):
    ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = server.complete(prompt, max_tokens=max_tokens, temperature=0, logprobs=20, ignore_eos=True, **ids)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    return reply["choices"][0]


def test_decoding_in_graphs_after_100_000_tokens_agrees_with_a_fresh_prefill(tmp_path):
    """MXFP4 weights, 32 heads and an FP8 KV cache. The two ways share no attention kernel."""
    folder, prompt = tmp_path / "slice", random.Random(0).choices(range(2000), k=TOKENS)
    subprocess.run([sys.executable, make_checkpoint.__file__, "mxfp4-slice", folder], check=True)
    with serve(folder, *FLAGS.split()) as server:
        started = time.monotonic()
        decoded, gaps = complete(server, prompt, 33), []
        seconds, graph_steps = time.monotonic() - started, server.metric("graph_steps_total")
        for count in (1, 32):
            server.post("/reset_prefix_cache").raise_for_status()
            prefilled = complete(server, prompt + decoded["token_ids"][:count], 1)
            one, other = decoded["logprobs"]["top_logprobs"][count], prefilled["logprobs"]["top_logprobs"][0]
            assert len(one.keys() & other.keys()) >= 10
            gaps += [abs(one[token] - other[token]) for token in one.keys() & other.keys()]
        log = server.log
    print(f"{log}\n{seconds:.1f} s, {graph_steps:.0f} steps in graphs, gap {statistics.mean(gaps):.3f}")
    assert graph_steps >= 32 and "self-check passed" in log and "GENERIC" not in log
    assert statistics.mean(gaps) < 0.15  # a near-tie among the experts moves a logprob by about 0.1
