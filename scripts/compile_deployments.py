"""Compile the documented deployments, as `mlaserve compile` would from their config.json.

    python scripts/compile_deployments.py                  # both AMD chips, under the installed Triton
    python scripts/compile_deployments.py --triton 3.9.0 --arch gfx942 gfx950 sm90

The second form installs that Triton release into build/, and leaves the environment's own alone.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from presets_drafts import DRAFTERS, write_drafter
from presets_kimi import GLM53_FLASH, K3, K31, KIMI_LINEAR
from presets_v4 import V4_PRO, V4_PRO_DSPARK, V41_FLASH

Config = dict[str, Any]

# The published models' sizes, and whatever else chooses a kernel.
_LATENT: Config = {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
}
_R1 = _LATENT | {"model_type": "deepseek_v3", "vocab_size": 129280, "max_position_embeddings": 163840}
_R1 |= {"num_attention_heads": 128, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
_R1 |= {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_KIMI = _LATENT | {"model_type": "kimi_k2", "vocab_size": 163840, "max_position_embeddings": 262144}
_KIMI |= {"num_attention_heads": 64, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_KIMI |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
_HY3: Config = {"model_type": "hy_v3", "vocab_size": 120832, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}
_HY3 |= {"num_hidden_layers": 80, "hidden_size": 4096, "intermediate_size": 13312, "moe_intermediate_size": 1536}
_HY3 |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "first_k_dense_replace": 1}
_HY3 |= {"num_experts": 192, "num_shared_experts": 1, "num_experts_per_tok": 8, "router_scaling_factor": 2.826}
_HY3 |= {"enable_lm_head_fp32": True, "num_nextn_predict_layers": 1, "rope_theta": 11158840.0}
_GLM52 = _R1 | {"model_type": "glm_moe_dsa", "vocab_size": 154880, "max_position_embeddings": 2**20}
_GLM52 |= {"num_hidden_layers": 78, "hidden_size": 6144, "intermediate_size": 12288, "n_group": 1, "topk_group": 1}
_GLM52 |= {"num_attention_heads": 64, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
_GLM52 |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_share_for_mtp_iteration": True}
_GLM52 |= {"index_topk_freq": 4, "index_skip_topk_offset": 3, "rms_norm_eps": 1e-5, "rope_theta": 8e6}
_V32 = _R1 | {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_HY4 = _GLM52 | {"model_type": "hy_v4", "vocab_size": 120832, "intermediate_size": 18432, "first_k_dense_replace": 1}
_HY4 |= {"index_skip_topk_offset": 2, "index_share_for_mtp_iteration": False, "routed_scaling_factor": 2.827}
_HY4 |= {"enable_lm_head_fp32": True, "rope_theta": 1e7}

_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_NIBBLES = {"num_bits": 4, "type": "int", "group_size": 32, "symmetric": True}
_INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"experts": {"targets": ["*.mlp.experts.*"], "weights": _NIBBLES}},
}
_FP4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
_MXFP4 = {
    "quant_method": "quark",
    "exclude": ["*.self_attn.*", "model.layers.61.*"],
    "global_quant_config": {"weight": _FP4, "input_tensors": _FP4 | {"is_dynamic": True}},
}
_DRAFTS = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""

# name: (config.json, the flags in docs/deployment.md that choose kernels)
DEPLOYMENTS: dict[str, tuple[Config, str]] = {
    "kimi-k2-thinking": (_KIMI | {"quantization_config": _INT4}, "-dp 2 -tp 4 --max-model-len 100K --max-num-seqs 256"),
    "r1-mxfp4": (
        _R1 | {"quantization_config": _MXFP4},
        "-tp 4 --kv-cache-dtype fp8 --max-model-len 70000 --max-num-seqs 32 --max-num-batched-tokens 163840",
    ),
    "hy3": (_HY3, "-dp 2 -tp 8 --enable-expert-parallel --all2all-backend all_to_all"),
    "r1-fp8": (_R1 | {"quantization_config": _FP8}, "-tp 8"),
    "glm52-fp8": (_GLM52 | {"quantization_config": _FP8}, f"-tp 8 --kv-cache-dtype fp8 --max-num-seqs 64 {_DRAFTS}"),
    "glm52-mxfp4": (
        _GLM52 | {"quantization_config": _MXFP4 | {"exclude": ["*.self_attn.*", "model.layers.78.*"]}},
        f"-tp 4 --kv-cache-dtype fp8 --max-num-seqs 64 {_DRAFTS}",
    ),
    "v32-fp8": (_V32 | {"quantization_config": _FP8 | {"scale_fmt": "ue8m0"}}, "-dp 8 --enable-expert-parallel"),
    "hy4": (_HY4, "-tp 8"),
}
_DSPARK = """--speculative-config '{"method": "dspark", "num_speculative_tokens": 5}'"""
_GLM53_FP8 = _FP8 | {"modules_to_not_convert": [r"re:.*\.(indexer\..*|([qkvb]|[fg]_[ab])_proj)$"]}
# Compiled only under --all or by name, since they take as long again. Their flags are in the models' own pages.
FURTHER_DEPLOYMENTS: dict[str, tuple[Config, str]] = {
    "v4-pro-dspark": (V4_PRO_DSPARK, f"-tp 8 --block-size 256 --max-num-seqs 64 {_DSPARK}"),
    "v4-pro-dp": (V4_PRO, f"-dp 8 --enable-expert-parallel --block-size 256 --max-num-seqs 32 {_DRAFTS}"),
    "kimi-linear": (KIMI_LINEAR, "--max-num-seqs 256"),
    "kimi-k3": (K3, "-tp 8 --max-num-seqs 64"),
    "kimi-k3-dspark": (K3, "-tp 8 --max-num-seqs 64 -sc.model dspark -sc.num_speculative_tokens 7"),
    "kimi-k2-eagle3": (
        _KIMI | {"quantization_config": _INT4},
        "-tp 8 --max-num-seqs 64 -sc.model eagle3-mla -sc.num_speculative_tokens 3",
    ),
    "kimi-k31": (K31, "-tp 8 --kv-cache-dtype fp8 --max-num-seqs 64"),
    "glm53-flash": (GLM53_FLASH | {"quantization_config": _GLM53_FP8}, f"-tp 4 --max-num-seqs 64 {_DRAFTS}"),
    "v41-flash": (V41_FLASH, f"-tp 4 --block-size 256 --max-num-seqs 64 {_DSPARK}"),
}


def use_triton(version: str) -> None:
    folder = Path(__file__).resolve().parents[1] / "build" / f"triton-{version}"
    if not folder.exists():
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), f"triton=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    sys.path.insert(0, str(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", nargs="+", default=["gfx942", "gfx950"])
    known = DEPLOYMENTS | FURTHER_DEPLOYMENTS
    parser.add_argument("--only", nargs="+", choices=known, default=list(DEPLOYMENTS))
    parser.add_argument("--all", dest="only", action="store_const", const=list(known), help="the further ones too")
    parser.add_argument("--triton", metavar="VERSION", help="a release to use in place of the installed one")
    args, flags_for_all = parser.parse_known_args()
    if args.triton:
        use_triton(args.triton)
    import triton

    from mlaserve.server.cli import compile as command
    from mlaserve.server.cli.main import parse

    failed = []
    for name in args.only:
        config, flags = known[name]
        print(f"== {name} {flags}, under Triton {triton.__version__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config))
            drafters = {name: write_drafter(Path(folder, name), sizes) for name, sizes in DRAFTERS.items()}
            words = [drafters.get(word, word) for word in shlex.split(flags)]
            if command.run(parse(["compile", folder, "--arch", *args.arch, *words, *flags_for_all])[1]):
                failed.append(name)
    print(f"Faults in: {', '.join(failed)}" if failed else "No faults.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
