"""Kimi K3 and K3.1 in plain float32, over a whole sequence. It shares no code with the server.

Without K3's keys it is Kimi Linear, which ties it to transformers.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


class PlainK3:
    device = torch.device("cpu")

    def __init__(self, config, weights):
        self.c, self.weights = config, weights
        self.sums = []  # of the last call: the running sum on its way into each layer, and at the end

    def __call__(self, ids, use_cache=False):
        """As a model of transformers is called, on one sequence."""
        size = self.c.get("attn_res_block_size")
        running, blocks = self.weights["model.embed_tokens.weight"][ids[0]], []
        self.sums = [running]
        for index in range(self.c["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x = self.norm(f"{layer}.input_layernorm", self.mean(f"{layer}.self_attention", blocks, running))
            if size and index % size == 0:
                blocks, running = [*blocks, running], 0
            recurrent = index + 1 in self.c["linear_attn_config"]["kda_layers"]
            running = running + (self.kda if recurrent else self.mla)(f"{layer}.self_attn", x)
            x = self.norm(f"{layer}.post_attention_layernorm", self.mean(f"{layer}.mlp", blocks, running))
            dense = index < self.c["first_k_dense_replace"]
            running = running + (self.mlp(f"{layer}.mlp", x) if dense else self.moe(f"{layer}.block_sparse_moe", x))
            self.sums.append(running)
        states = self.norm("model.norm", self.mean("model.output_attn", blocks, running))
        return SimpleNamespace(logits=self.linear("lm_head", states)[None])

    def linear(self, module, x):
        return x @ self.weights[f"{module}.weight"].T

    def norm(self, module, x, eps=None):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{module}.weight"], eps or self.c["rms_norm_eps"])

    def mean(self, prefix, blocks, running):
        if not blocks:
            return running
        vectors = torch.stack([*blocks, running])
        return (self.linear(f"{prefix}_res_proj", self.norm(f"{prefix}_res_norm", vectors)).softmax(0) * vectors).sum(0)

    def mlp(self, module, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(f"{module}.{name}", x) for name in names[:2])
        if self.c.get("hidden_act") != "situ":
            return self.linear(f"{module}.{names[2]}", F.silu(gate) * up)
        first, second = self.c["activation_situ_beta"], self.c["activation_situ_linear_beta"]
        hidden = first * torch.tanh(gate / first) * torch.sigmoid(gate) * second * torch.tanh(up / second)
        return self.linear(f"{module}.{names[2]}", hidden)

    def moe(self, module, x):
        scores = self.linear(f"{module}.gate", x).sigmoid()
        best = (scores + self.weights[f"{module}.gate.e_score_correction_bias"]).topk(self.c["num_experts_per_token"])
        shares = torch.zeros_like(scores).scatter(1, best.indices, 1.0) * scores
        shares *= self.c["routed_scaling_factor"] / shares.sum(1, keepdim=True)
        latent = "routed_expert_hidden_size" in self.c
        inputs = self.linear(f"{module}.routed_expert_down_proj", x) if latent else x
        results = [self.mlp(f"{module}.experts.{e}", inputs, ("w1", "w3", "w2")) for e in range(shares.shape[1])]
        routed = torch.einsum("te,eth->th", shares, torch.stack(results))
        if latent:
            routed = self.linear(f"{module}.routed_expert_up_proj", self.norm(f"{module}.routed_expert_norm", routed))
        return routed + self.mlp(f"{module}.shared_experts", x)

    def kda(self, module, x):
        settings = self.c["linear_attn_config"]
        heads, dim = settings["num_heads"], settings["head_dim"]

        def convolved(name):
            taps = self.weights[f"{module}.{name}_conv1d.weight"]
            projected = F.pad(self.linear(f"{module}.{name}_proj", x).T, (taps.shape[2] - 1, 0))
            return F.silu(F.conv1d(projected, taps, groups=len(taps))).T.reshape(-1, heads, dim)

        def low_rank(name):
            return self.linear(f"{module}.{name}_b_proj", self.linear(f"{module}.{name}_a_proj", x))

        q, k, v = map(convolved, "qkv")
        q, k = (part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
        beta = self.linear(f"{module}.b_proj", x).sigmoid()
        f = (low_rank("f") + self.weights[f"{module}.dt_bias"]).view(-1, heads, dim)
        rate = self.weights[f"{module}.A_log"].flatten()[:heads, None].exp()
        bound = settings.get("gate_lower_bound")
        decay = (bound * torch.sigmoid(rate * f) if bound else -rate * F.softplus(f)).exp()

        state, outputs = torch.zeros(heads, dim, dim), []
        for t in range(len(x)):
            state = decay[t, :, :, None] * state
            state = state + k[t, :, :, None] * beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            outputs.append(q[t, :, None] @ state / dim**0.5)
        gate = self.linear(f"{module}.g_proj", x) if settings.get("use_full_rank_gate") else low_rank("g")
        normed = self.norm(f"{module}.o_norm", torch.stack(outputs)).flatten(1)
        return self.linear(f"{module}.o_proj", normed * gate.sigmoid())

    def mla(self, module, x):
        c, tokens = self.c, len(x)
        heads, nope = c["num_attention_heads"], c["qk_nope_head_dim"]
        seen = torch.ones(tokens, tokens, dtype=torch.bool).tril()
        if c["q_lora_rank"]:
            query_latent = self.norm(f"{module}.q_a_layernorm", self.linear(f"{module}.q_a_proj", x), 1e-6)
            q = self.linear(f"{module}.q_b_proj", query_latent)
            if "dsa_config" in c:
                seen &= self.chosen(f"{module}.indexer", x, query_latent, seen)
        else:
            q = self.linear(f"{module}.q_proj", x)
        latent, shared_key = self.linear(f"{module}.kv_a_proj_with_mqa", x).tensor_split([c["kv_lora_rank"]], 1)
        expanded = self.linear(f"{module}.kv_b_proj", self.norm(f"{module}.kv_a_layernorm", latent, 1e-6))
        k, v = expanded.view(tokens, heads, -1).transpose(0, 1).tensor_split([nope], 2)
        k = torch.cat([k, shared_key.expand(heads, -1, -1)], 2)
        out = F.scaled_dot_product_attention(q.view(tokens, heads, -1).transpose(0, 1), k, v, seen)
        out = out.transpose(0, 1).flatten(1)
        if c.get("mla_use_output_gate"):
            out = out * self.linear(f"{module}.g_proj", x).sigmoid()
        return self.linear(f"{module}.o_proj", out)

    def chosen(self, module, x, query_latent, seen):
        dsa = self.c["dsa_config"]
        q = self.linear(f"{module}.wq_b", query_latent).view(len(x), dsa["index_num_heads"], -1)
        gain, bias = (self.weights[f"{module}.k_norm.{name}"] for name in ("weight", "bias"))
        k = F.layer_norm(self.linear(f"{module}.wk", x), gain.shape, gain, bias, self.c["rms_norm_eps"])
        scores = (self.linear(f"{module}.weights_proj", x)[:, None] @ (q @ k.T).relu())[:, 0]
        best = scores.masked_fill(~seen, -torch.inf).topk(min(dsa["index_topk"], len(x))).indices
        return torch.zeros_like(seen).scatter(1, best, True)
