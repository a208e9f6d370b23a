"""DeepSeek-V4 and V4.1 with their drafters, in float32: a whole sequence at once, from a dict of decoded weights.

It imports nothing of the server's. transformers has neither V4.1 nor the drafters, but its V4 checks the rest.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F


class PlainModel:
    def __init__(self, config, weights, classes=None):
        """`classes`: each token id's, for Engram."""
        self.newer = config["model_type"] == "deepseek_v41"
        self.c = SimpleNamespace(**config.get("text_config", config))
        self.weights = weights
        self.classes = classes
        self.device = "cpu"

    def __call__(self, ids, use_cache=False):
        """As transformers' models are called."""
        streams, pre, _ = self.body(ids[0])
        return SimpleNamespace(logits=self.logits("", streams, pre)[None])

    def body(self, ids):
        """The final streams [tokens, streams, hidden], the last `pre`, and the streams at each layer's start."""
        streams, pre = self.start(ids)
        shared = {}
        inputs = []
        for index in range(self.c.num_hidden_layers):
            if index in getattr(self.c, "engram_layer_ids", ()):
                streams = self.engram(index, ids, streams)
            inputs.append(streams)
            name = f"layers.{index}"
            streams, pre = self.layer(name, ids, streams, pre, lambda x, index=index: self.attention(index, x, shared))
        return streams, pre, [*inputs, streams]

    def start(self, ids):
        streams = self.weights["embed.weight"][ids][:, None].expand(-1, self.c.hc_mult, -1)
        return streams, torch.eye(self.c.hc_mult)[0].expand(len(ids), -1)

    def layer(self, name, ids, streams, pre, attention):
        for part, function in (("attn", attention), ("ffn", lambda x: self.experts(f"{name}.ffn", ids, x))):
            own_pre, post, carry = self.mixing(f"{name}.hc_{part}", streams)
            x = torch.einsum("ts,tsh->th", pre if self.newer else own_pre, streams)
            y = function(self.norm(f"{name}.{part}_norm", x))
            streams = post[:, :, None] * y[:, None] + torch.einsum("tij,tih->tjh", carry, streams)
            pre = own_pre
        return streams, pre

    def mixing(self, name, streams):
        count, eps = self.c.hc_mult, self.c.hc_eps
        logits = self.rms(streams.flatten(1)) @ self.weights[f"{name}_fn"].T
        scale, base = self.weights[f"{name}_scale"], self.weights[f"{name}_base"]
        pre = torch.sigmoid(logits[:, :count] * scale[0] + base[:count]) + eps
        if len(scale) == 1:
            return pre
        post = 2 * torch.sigmoid(logits[:, count : 2 * count] * scale[1] + base[count : 2 * count])
        carry = (logits * scale[2] + base)[:, 2 * count :].view(-1, count, count).softmax(2) + eps
        for axis in [1, *[2, 1] * (self.c.hc_sinkhorn_iters - 1)]:
            carry = carry / (carry.sum(axis, keepdim=True) + eps)
        return pre, post, carry

    def logits(self, prefix, streams, pre):
        pre = pre if self.newer else self.mixing(f"{prefix}hc_head", streams)
        return self.linear("head", self.norm(f"{prefix}norm", torch.einsum("ts,tsh->th", pre, streams)))

    # Attention

    def attention(self, index, x, shared):
        """`shared` carries entries, index keys, candidates and the last choice from layer to layer."""
        name = f"layers.{index}.attn"
        ratio = self.c.compress_ratios[index]
        positions = torch.arange(len(x))
        keys = self.window_keys(name, x, positions, ratio)
        seen = self.in_window(len(x))
        if ratio:
            self.compress(index, name, x, shared)
            visible = torch.arange(len(x) // ratio) < (positions[:, None] + 1) // ratio
            if f"{name}.indexer.wq_b.weight" in self.weights:
                shared["chosen"] = self.choose(index, name, x, visible, shared)
            keys = torch.cat([keys, shared["entries"]])
            seen = torch.cat([seen, visible if ratio == 128 else shared["chosen"]], 1)
        return self.attend(name, x, positions, keys, seen, ratio)

    def in_window(self, tokens):
        return torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - self.c.sliding_window)

    def window_keys(self, name, x, positions, ratio=0):
        return self.rotate(self.norm(f"{name}.kv_norm", self.linear(f"{name}.wkv", x)), positions, ratio)

    def queries(self, name, matrix, x, heads):
        return self.linear(matrix, self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x))).unflatten(
            1, (heads, -1)
        )

    def attend(self, name, x, positions, keys, seen, ratio=0):
        query = self.queries(name, f"{name}.wq_b", x, self.c.num_attention_heads)
        query = self.rotate(query if self.newer else self.rms(query), positions, ratio)
        scores = (query @ keys.T / math.sqrt(self.c.head_dim)).masked_fill(~seen[:, None], -math.inf)
        sinks = self.weights[f"{name}.attn_sink"][None, :, None].expand(len(x), -1, 1)
        mixed = self.rotate(torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ keys, -positions, ratio)
        by_group = self.weights[f"{name}.wo_a.weight"].unflatten(0, (self.c.o_groups, -1))
        low_rank = torch.einsum("tgd,grd->tgr", mixed.reshape(len(x), self.c.o_groups, -1), by_group)
        return self.linear(f"{name}.wo_b", low_rank.flatten(1))

    def compress(self, index, name, x, shared):
        if self.newer and index not in self.c.kv_source_layer_ids:
            return
        ratio = self.c.compress_ratios[index]
        firsts = torch.arange(len(x) // ratio) * ratio
        entries = self.pool(f"{name}.compressor", x, ratio)
        shared["entries"] = self.rotate(entries, firsts, ratio)
        if self.newer:
            keys = self.norm(f"{name}.indexer.k_norm", self.linear(f"{name}.indexer.wk", entries))
            shared["keys"] = self.rotate(keys, firsts, ratio)
        elif ratio == 4:
            shared["keys"] = self.rotate(self.pool(f"{name}.indexer.compressor", x, ratio), firsts, ratio)

    def pool(self, name, x, ratio):
        values = self.linear(f"{name}.wkv", x)
        if ratio == 1:
            return self.norm(f"{name}.norm", values)
        gates = self.linear(f"{name}.wgate", x)
        if not self.newer:
            gates = gates + self.weights[f"{name}.ape"][torch.arange(len(x)) % ratio]
        dim = len(self.weights[f"{name}.norm.weight"])
        entries = torch.zeros(len(x) // ratio, dim)
        for entry in range(len(entries)):
            spans = [(slice(entry * ratio, (entry + 1) * ratio), slice(-dim, None))]
            if ratio == 4 and entry:
                spans.append((slice((entry - 1) * ratio, entry * ratio), slice(dim)))
            own_values, own_gates = (torch.cat([rows[span] for span in spans]) for rows in (values, gates))
            entries[entry] = (own_gates.softmax(0) * own_values).sum(0)
        return self.norm(f"{name}.norm", entries)

    def choose(self, index, name, x, visible, shared):
        query = self.queries(name, f"{name}.indexer.wq_b", x, self.c.index_n_heads)
        query = self.rotate(query, torch.arange(len(x)), ratio=1)
        weights = self.linear(f"{name}.indexer.weights_proj", x)  # a constant factor changes no choice
        scores = ((query @ shared["keys"].T).relu() * weights[..., None]).sum(1).masked_fill(~visible, -math.inf)
        ranking = getattr(self.c, "candidate_source_layer_id", math.inf)
        if index == ranking:
            size = self.c.candidate_block_size
            blocks = F.pad(scores, (0, -scores.shape[1] % size), value=-math.inf).unflatten(1, (-1, size)).amax(2)
            blocks[torch.arange(len(x)), (visible.sum(1) - 1) // size] = math.inf
            shared["candidates"] = best(blocks, self.c.candidate_topk_blocks).repeat_interleave(size, 1)
        elif index > ranking:
            scores = scores.masked_fill(~shared["candidates"][:, : scores.shape[1]], -math.inf)
        return best(scores, self.c.index_topk)

    def rotate(self, x, positions, ratio):
        dim = self.c.qk_rope_head_dim
        theta = self.c.compress_rope_theta if ratio else self.c.rope_theta
        frequencies = theta ** (-torch.arange(0, dim, 2) / dim)
        if ratio:
            yarn = self.c.rope_scaling
            low, high = (
                dim
                * math.log(yarn["original_max_position_embeddings"] / (2 * math.pi * yarn[beta]))
                / (2 * math.log(theta))
                for beta in ("beta_fast", "beta_slow")
            )
            low, high = max(math.floor(low), 0), math.ceil(high)
            slow = ((torch.arange(dim // 2) - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (1 - slow + slow / yarn["factor"])
        angles = (positions[:, None] * frequencies).view(len(x), *[1] * (x.ndim - 2), dim // 2)
        pairs = torch.complex(x[..., -dim::2], x[..., 1 - dim :: 2]) * torch.exp(1j * angles)
        return torch.cat([x[..., :-dim], torch.view_as_real(pairs).flatten(-2)], -1)

    # Experts and Engram

    def experts(self, name, ids, x):
        scores = F.softplus(self.linear(f"{name}.gate", x)).sqrt()
        top_k = self.c.num_experts_per_tok
        if name.startswith("mtp"):
            top_k = getattr(self.c, "dspark_num_experts_per_tok", top_k)
        if f"{name}.gate.tid2eid" in self.weights:
            chosen = torch.zeros_like(scores).scatter(1, self.weights[f"{name}.gate.tid2eid"][ids], 1.0)
        else:
            chosen = best(scores + self.weights[f"{name}.gate.bias"], top_k)
        shares = F.normalize(scores * chosen, p=1) * self.c.routed_scaling_factor
        routed = (shares[:, [e]] * self.mlp(f"{name}.experts.{e}", x) for e in range(scores.shape[1]))
        return sum(routed, self.mlp(f"{name}.shared_experts", x))

    def mlp(self, name, x):
        limit = self.c.swiglu_limit
        gate = self.linear(f"{name}.w1", x).clamp(max=limit)
        return self.linear(f"{name}.w2", F.silu(gate) * self.linear(f"{name}.w3", x).clamp(-limit, limit))

    def engram(self, index, ids, streams):
        c, name = self.c, f"layers.{index}.engram"
        bound = (2**63 - 1) // c.engram_compressed_vocab_size // 2
        multipliers = np.random.default_rng(10007 * index).integers(0, bound, c.engram_max_ngram_size) * 2 + 1
        primes = engram_primes(c)[c.engram_layer_ids.index(index)]
        classes = self.classes[ids].numpy()
        hashes = classes * multipliers[0]
        rows = []
        for back in range(1, c.engram_max_ngram_size):
            earlier = np.concatenate([np.full(back, int(self.classes[c.engram_pad_token_id])), classes])[: len(ids)]
            hashes = hashes ^ earlier * multipliers[back]
            for _ in range(c.engram_n_heads):
                rows.append(sum(primes[: len(rows)]) + hashes % primes[len(rows)])
        found = self.weights[f"{name}.embed.weight"][torch.from_numpy(np.stack(rows, 1))].flatten(1)
        keys, value = self.linear(f"{name}.wkv", found).view(len(ids), c.hc_mult + 1, -1).split(c.hc_mult, 1)
        weight = self.weights[f"{name}.q_weight"] * self.weights[f"{name}.k_weight"]
        match = (self.rms(streams) * weight * self.rms(keys)).sum(2, keepdim=True) / math.sqrt(c.hidden_size)
        return streams + torch.sigmoid(match.sign() * match.abs().clamp(min=1e-6).sqrt()) * value

    # Drafters

    def drafts(self, tokens, count):
        """The greedy drafts that follow `tokens`, recomputed from nothing."""
        return (self.dspark if hasattr(self.c, "dspark_block_size") else self.mtp)(list(tokens), count)

    def mtp(self, tokens, count):
        def attention(x):
            positions = torch.arange(len(x))
            keys = self.window_keys("mtp.0.attn", x, positions)
            return self.attend("mtp.0.attn", x, positions, keys, self.in_window(len(x)))

        states, _, _ = self.body(torch.tensor(tokens[:-1]))
        for _ in range(count):
            ids = torch.tensor(tokens[1:])
            embedded = self.linear("mtp.0.e_proj", self.norm("mtp.0.enorm", self.weights["embed.weight"][ids]))
            streams = self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", states)) + embedded[:, None]
            streams, _ = self.layer("mtp.0", ids, streams, None, attention)
            tokens.append(int(self.logits("mtp.0.", streams, None)[-1].argmax()))
            states = torch.cat([states, streams[-1:]])
        return tokens[-count:]

    def dspark(self, tokens, count):
        known = len(tokens) - 1
        _, _, inputs = self.body(torch.tensor(tokens[:-1]))
        means = [inputs[layer if self.newer else layer + 1].mean(1) for layer in self.c.dspark_target_layer_ids]
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", torch.cat(means, 1)))
        context = context[-self.c.sliding_window :]
        positions = torch.arange(known - len(context), known + count)

        ids = torch.tensor([tokens[-1], *[self.c.dspark_noise_token_id] * (count - 1)])
        streams, pre = self.start(ids)
        for stage in range(3):

            def attention(x, name=f"mtp.{stage}.attn"):
                keys = self.window_keys(name, torch.cat([context, x]), positions)
                return self.attend(name, x, positions[-count:], keys, torch.ones(count, len(keys), dtype=torch.bool))

            streams, pre = self.layer(f"mtp.{stage}", ids, streams, pre, attention)
        first, second = ("embed", "head") if self.newer else ("markov_w1", "markov_w2")
        for row in self.logits("mtp.2.", streams, pre):
            bias = self.linear(
                f"mtp.2.markov_head.{second}", self.weights[f"mtp.2.markov_head.{first}.weight"][tokens[-1]]
            )
            tokens.append(int((row + bias).argmax()))
        return tokens[-count:]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def rms(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.c.rms_norm_eps).sqrt()

    def norm(self, name, x):
        return self.rms(x) * self.weights[f"{name}.weight"]


def best(scores, count):
    """As a mask, without any that are -inf."""
    top = scores.topk(min(count, scores.shape[1]))
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, top.indices, top.values > -math.inf)


def engram_primes(c):
    """For each Engram layer, the rows of each head."""
    heads = (c.engram_max_ngram_size - 1) * c.engram_n_heads
    numbers = range(c.engram_vocab_size, 2 * c.engram_vocab_size + 200)
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return [[next(primes) for _ in range(heads)] for _ in c.engram_layer_ids]
