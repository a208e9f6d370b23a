"""A slice of a published model at its real widths, over HTTP."""

import os
import random
import re
import statistics
import subprocess
import sys
import time

import httpx
import make_checkpoint
import pytest
from server_process import serving

pytestmark = pytest.mark.gpu
TOKENS = 100_000
FLAGS = "--kv-cache-dtype fp8 --max-model-len 100K --max-num-seqs 32 --num-gpu-blocks-override 2000"


def complete(client, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 20, "ignore_eos": True}
    reply = client.post("/v1/completions", json=body | {"return_token_ids": True, "return_tokens_as_token_ids": True})
    assert reply.json()["usage"]["prompt_tokens"] == len(prompt)
    return reply.json()["choices"][0]


def test_decoding_in_graphs_after_100_000_tokens_agrees_with_a_fresh_prefill(tmp_path):
    """MXFP4 weights, 32 heads and an FP8 KV cache. The two ways share no attention kernel."""
    folder, log, prompt = tmp_path / "slice", tmp_path / "log", random.Random(0).choices(range(2000), k=TOKENS)
    subprocess.run([sys.executable, make_checkpoint.__file__, "mxfp4-slice", folder], check=True)
    command = [sys.executable, "-P", "-m", "mlaserve", "serve", str(folder), *FLAGS.split()]
    with (
        serving(command, dict(os.environ), log, 300) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        started = time.monotonic()
        decoded, gaps = complete(client, prompt, 33), []
        seconds = time.monotonic() - started
        graph_steps = float(re.search(r"^mlaserve:graph_steps_total\S* (\S+)$", client.get("/metrics").text, re.M)[1])
        for count in (1, 32):
            client.post("/reset_prefix_cache").raise_for_status()
            prefilled = complete(client, prompt + decoded["token_ids"][:count], 1)
            one, other = decoded["logprobs"]["top_logprobs"][count], prefilled["logprobs"]["top_logprobs"][0]
            assert len(one.keys() & other.keys()) >= 10
            gaps += [abs(one[token] - other[token]) for token in one.keys() & other.keys()]
    print(f"{log.read_text()}\n{seconds:.1f} s, {graph_steps:.0f} steps in graphs, gap {statistics.mean(gaps):.3f}")
    assert graph_steps >= 32 and "self-check passed" in log.read_text() and "GENERIC" not in log.read_text()
    assert statistics.mean(gaps) < 0.15  # a near-tie among the experts moves a logprob by about 0.1
