"""vLLM's command lines, as the configuration they become."""

import argparse
import contextlib
import json
import logging
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from frontend.scripted import MODEL
from frontend.vllm_lines import KIMI, R1
from mlaserve.models.errors import ConfigError
from mlaserve.server.cli import bench, chat, foreign
from mlaserve.server.cli.flags import ENGINE_FLAGS, SERVING_FLAGS
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.serve import http_config
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.config import FIT_MEMORY, EngineConfig
from mlaserve.server.engine.dtypes import check_kv_dtype


def configs(line):
    command, args = parse(shlex.split(line))
    assert command == "serve"
    engine = engine_config(args)
    return engine, http_config(args, engine.model)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlaserve"), "propagate", True)
    return caplog


@pytest.mark.parametrize("command", ["", "serve "])
def test_the_kimi_line(command):
    engine, http = configs(command + KIMI)
    sizes = {"max_model_len": 102400, "max_num_seqs": 256, "tensor_parallel_size": 4, "data_parallel_size": 2}
    assert engine == EngineConfig(model="Kimi-K2-Thinking", enforce_eager=True, **sizes)
    assert (http.host, http.port, http.served_model_name) == ("127.0.0.1", 22234, ["kimi-k2"])


def test_the_r1_line_and_what_it_logs(log):
    engine, http = configs(R1)
    sizes = {"max_model_len": 70000, "max_num_seqs": 32, "max_num_batched_tokens": 163840, "tensor_parallel_size": 4}
    assert engine == EngineConfig(model=R1.split()[0], gpu_memory_utilization=0.95, kv_cache_dtype="fp8", **sizes)
    assert (http.host, http.port, http.served_model_name) == ("localhost", 8989, [engine.model])
    for flag in ("swap-space", "trust-remote-code", "compilation-config", "async-scheduling", "block-size 1 becomes"):
        assert log.text.count(f"--{flag}") == 1


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--max_model_len=100k -tp 8 -O3", {"max_model_len": 100_000, "tensor_parallel_size": 8}),
        ("--max-model-len -1 --max-num-batched-tokens 1.5K", {"max_model_len": -1, "max_num_batched_tokens": 1536}),
        ("--max-model-len auto --dtype half", {"max_model_len": FIT_MEMORY, "dtype": "float16"}),
        ("--no-enable_prefix_caching --no-self-check", {"enable_prefix_caching": False, "self_check": False}),
        ("--kv-cache-dtype fp8_e4m3 --block-size 128", {"kv_cache_dtype": "fp8", "block_size": 128}),
        ("--load-format dummy --dtype float -pp 1", {"load_format": "dummy", "dtype": "float32"}),
        ("--all2all-backend mori_high_throughput", {"all2all_backend": "all_to_all"}),
        ("--speculative-config.method deepseek_mtp", {"num_speculative_tokens": 1, "speculative_method": "mtp"}),
        (
            """-sc '{"method": "mtp"}' -sc.num_speculative_tokens=3""",
            {"num_speculative_tokens": 3, "speculative_method": "mtp"},
        ),
        ("""--hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d x""", {"hf_overrides": {"a": {"b": 1, "c_d": "x"}}}),
        ("--profiler-config.torch_profiler_dir traces", {"profile_dir": "traces"}),
        (
            """--speculative-config '{"num_speculative_tokens": 2}' -sc.method mtp""",
            {"num_speculative_tokens": 2, "speculative_method": "mtp"},
        ),
        ("--kv-cache-dtype bfloat16 --linear-backend aiter", {"kv_cache_dtype": "bfloat16"}),
        ("--kv-cache-memory-bytes 2G --max-logprobs -1", {"kv_cache_memory_bytes": 2**31, "max_logprobs": -1}),
        ("--long-prefill-token-threshold 0 --scheduling-policy fcfs", {"long_prefill_token_threshold": 0}),
        ("--safetensors-load-strategy torchao --max-logprobs 0", {"max_logprobs": 0}),
        ("--safetensors-load-strategy prefetch", {"safetensors_load_strategy": "prefetch"}),
        ("--logging-config.formatter json", {"log_format": "json"}),
        (
            "--spec-method eagle3 --spec-model d --spec-tokens 3",
            {"num_speculative_tokens": 3, "speculative_method": "eagle3", "speculative_model": "d"},
        ),
        ("""-sc '{"num_speculative_tokens": "2"}' --mamba-cache-mode align""", {"num_speculative_tokens": 2}),
        (
            """--hf-overrides.a False --hf-overrides.b '"False"' --hf-overrides.c+ x,y""",
            {"hf_overrides": {"a": False, "b": "False", "c": ["x", "y"]}},
        ),
    ],
)
def test_spellings(line, fields):
    assert configs(f"m {line}")[0] == EngineConfig(model="m", **fields)


@pytest.mark.parametrize(
    ("line", "ranks", "master"),
    [
        ("-tp 16 --nnodes 2 --master-addr head", range(8), ("head", 29501)),
        ("-tp 4 -dp 4 --nnodes 4 --node-rank 3 --headless --master-port 7", range(12, 16), ("127.0.0.1", 7)),
        ("-tp 2 -dp 4 --data-parallel-size-local 1 -dpa head -dpp 9", range(2), ("head", 9)),
        ("-tp 2 -dp 4 --headless -dpl 3 --data-parallel-start-rank 1", range(2, 8), ("127.0.0.1", 29501)),
        ("-dp 2 -dpl 2", range(2), ("127.0.0.1", 29501)),
    ],
)
def test_both_spellings_of_several_nodes(line, ranks, master):
    engine, _ = configs(f"m {line}")
    assert (engine.ranks, (engine.master_addr, engine.master_port)) == (ranks, master)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --tensor-paralel-size 2", "unknown flag --tensor-paralel-size; did you mean --tensor-parallel-size?"),
        ("serv m", "did you mean serve?"),
        ("--port 1", "name a model"),
        ("m --model n", "two models"),
        ("m --max-model-len 1x", "not a size"),
        ("m -tp 0", "tensor_parallel_size"),
        ("m --port 70000", "port"),
        ("m --api-key ''", "--api-key is empty"),
        ("m --gpu-memory-utilization 95", "gpu_memory_utilization"),
        ("m --kv-cache-dtype fp8_e5m2", "fp8_e5m2 is not supported"),
        ("m --load-format gguf", "gguf is not supported"),
        ("m -pp 2", "--pipeline-parallel-size is not supported"),
        ("m --enable-lora", "--enable-lora is not supported"),
        ("m --kv-transfer-config.kv_role kv_both", "kv_connector None is not supported"),
        ("m -q gptq", "gptq is not supported"),
        ("m -sc.method eagle", "eagle is not supported"),
        ("m -sc.model other -sc.method dflash", "dflash is not supported, only mtp, eagle3, dspark"),
        ("m -sc.model ngram", "the method ngram is not supported"),
        ("m --spec-model ''", "the model is empty"),
        ("m --spec-tokens 2 -sc.num_speculative_tokens 3", "--spec-tokens 2 contradicts"),
        ("m --spec-tokens 99", "--speculative-config.num_speculative_tokens 99 is out of range"),
        ("m --speculative-model x", "did you mean --spec-model?"),
        ("m --dcp 2", "did you mean -dcp?"),
        (
            "m --kv-transfer-config.kv-connector NixlConnector --kv-transfer-config.kv-role producer",
            "--kv-transfer-config.kv_role producer is not supported; these are: kv_both, kv_consumer, kv_producer",
        ),
        ("m -tp 8 --nnodes 3", "does not divide"),
        ("m -tp 8 --nnodes 2 --node-rank 2", "--node-rank 2"),
        ("m --headless", "rank 0 serves HTTP"),
        ("m -dp 4 -dpl 2 -dpr 2", "needs --headless"),
        ("m -dp 4 -dpl 2 -dpr 3 --headless", "do not fit"),
        ("m -dp 4 -dpl 0", "at least 1"),
        ("m -dp 4 --nnodes 2 -dpl 3", "contradict"),
        ("m --master-addr a -dpa b", "differ"),
        ("m --ssl-certfile '' --ssl-keyfile ''", "--ssl-certfile is empty"),
        ("m --scheduling-policy lifo", "--scheduling-policy lifo is not supported; these are: fcfs, priority"),
        ("m --safetensors-load-strategy x", "these are: eager, lazy, prefetch"),
        ("m --logging-config.log_level DEBUG", "only formatter, not log_level"),
    ],
)
def test_refusals_name_their_cause(line, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        configs(line)


def faults(line):
    with pytest.raises(ConfigError) as refusal:
        configs(line)
    heading, *found = str(refusal.value).split("\n  ")
    assert not found or heading == f"{len(found)} faults in the flags:"
    return found or [heading]


BAD = {
    "--tensor-paralel-size 2": "did you mean --tensor-parallel-size?",
    "--frobnicate": "unknown flag --frobnicate",
    "--enable-lora": "--enable-lora is not supported",
    "-pp 2": "--pipeline-parallel-size is not supported",
    "--port http": "--port: invalid int value: 'http'",
    "--max-model-len=1x": "'1x' is not a size",
    "--device tpu": "invalid choice: 'tpu'",
    "--seed": "--seed: expected one argument",
    "--enforce-eager=yes": "--enforce-eager",
    "--dtype int4": "--dtype int4 is not supported",
    "--kv-cache-dtype fp8_e5m2": "fp8_e5m2 is not supported",
    "--gpu-memory-utilization 95": "--gpu-memory-utilization 95.0 is out of range",
    "--max-num-seqs 0": "--max-num-seqs 0 is out of range",
    "--shutdown-timeout -1": "--shutdown-timeout -1.0 is out of range",
    "--hf-overrides [1]": "not a JSON object",
    "-sc.method eagle": "eagle is not supported",
    "-q gptq": "gptq is not supported",
    "--tool-call-parser hermes": "--tool-call-parser hermes is not supported",
    "--reasoning-parser qwen3": "--reasoning-parser qwen3 is not supported",
    "--api-key ''": "--api-key is empty",
}


@pytest.mark.parametrize("order", [list(BAD), list(reversed(BAD))])
def test_one_run_reports_each_bad_flag_once(order):
    found = faults(f"m --max-logprobs 5 {' '.join(order)} --host localhost")
    assert len(found) == len(BAD)
    assert [cause for cause in BAD.values() if not any(cause in fault for fault in found)] == []


@pytest.mark.parametrize("line", ["m -tp x --nnodes 2", "m --tensor-paralel-size 2 --nnodes 2", "--bogus 3 --model m"])
def test_a_bad_flag_puts_no_blame_on_the_right_ones(line):
    assert len(faults(line)) == 1


def test_other_commands_report_their_own_flags_with_the_shared_ones():
    assert len(faults("plan m --bogus --dtype int4 --enable-lora --gpu")) >= 4
    assert len(faults("bench --concurrency x --bogus --port 0")) == 3


def test_expert_balancing_takes_vllms_keys_and_names_what_it_does_not_do(log):
    line = "m -dp 8 -ep --enable-eplb"
    engine, _ = configs(line + """ --eplb-config '{"window_size": 5}' --eplb-config.num_redundant_experts 32""")
    assert (engine.eplb_config.window_size, engine.eplb_config.step_interval) == (5, 3000)
    assert engine.layout.balanced and engine.layout.redundant_experts == 32 and not log.messages
    for words, warning in [
        ("m -dp 8 --enable-eplb", "needs --enable-expert-parallel on several GPUs"),
        ("m -ep --enable-eplb", "needs --enable-expert-parallel on several GPUs"),
        (f"{line} --deterministic", "ignored under --deterministic"),
        ("m -dp 8 -ep --eplb-config.num_redundant_experts 8", "ignored without --enable-eplb"),
    ]:
        log.clear()
        layout = configs(words)[0].layout
        assert warning in log.text and not layout.balanced and not layout.redundant_experts
    configs(f"{line} --eplb-config.communicator nixl")
    assert "the communicator nixl is ignored" in log.text
    for words, fault in [(".policy flat", "policy"), (".window 3", "window"), (".step_interval 0", "step_interval")]:
        with pytest.raises(ConfigError, match=f"--eplb-config.*{fault}"):
            configs(f"{line} --eplb-config{words}")
    with pytest.raises(ConfigError, match="--eplb-config: 3 is not a JSON object"):
        configs(f"{line} --eplb-config 3")


def test_a_split_takes_the_line_of_vllms_recipes(log):
    extra = {"enforce_handshake_compat": False, "kv-lease-duration": "60"}
    line = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_both",
        "kv_port": "21001",
        "kv_connector_extra_config": extra,
    }
    transfer = configs(f"m --kv-transfer-config '{json.dumps(line)}'")[0].kv_transfer_config
    assert (transfer.kv_port, transfer.lease_seconds) == (21001, 60.0)
    assert log.messages == ["These keys of --kv-transfer-config have no effect here: enforce_handshake_compat"]


def test_a_flag_that_would_change_vllms_behaviour_gets_its_own_warning(log):
    configs("m --enable-dbo --no-enable-chunked-prefill --distributed-executor-backend ray --linear-backend aiter")
    assert len(log.messages) == 4
    assert "--enable-dbo is ignored: a step is one batch" in log.text
    assert "--no-enable-chunked-prefill is ignored: long prompts are always computed in chunks" in log.text
    assert "--distributed-executor-backend is ignored: Ray is not used" in log.text
    log.clear()
    configs("m --no-enable-dbo --enable-chunked-prefill --stream-interval 1")
    assert log.messages == [
        "These flags have no effect here: --no-enable-dbo, --enable-chunked-prefill, --stream-interval"
    ]


@pytest.mark.parametrize(
    ("stored", "line", "served"),
    [
        ("bfloat16", "", None),
        ("float32", "--dtype bf16", None),
        ("float32", "--device cuda", None),
        ("float32", "--device cpu", "float32"),
        ("float16", "", "float16"),
        ("bfloat16", "--dtype float32", "float32"),
    ],
)
def test_a_named_kv_dtype_must_be_the_served_one(stored, line, served):
    config = configs(f"m --kv-cache-dtype bfloat16 {line}")[0]
    with pytest.raises(ConfigError, match=f"which is {served}:") if served else contextlib.nullcontext():
        check_kv_dtype(config, SimpleNamespace(dtype=stored))


def test_quantization_must_agree_with_the_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    with pytest.raises(ConfigError, match="checkpoint is unquantized"):
        configs(f"{tmp_path} -q fp8")
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(MODEL | {"quantization_config": quantization}))
    assert configs(f"{tmp_path} -q fp8")[0] == EngineConfig(model=str(tmp_path))


def test_keys_and_origins(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    assert configs("m")[1].api_key == ["inherited"]
    http = configs("""m --api-key a b --allowed-origins '["https://a.test"]'""")[1]
    assert (http.api_key, http.allowed_origins) == (["a", "b"], ["https://a.test"])


@pytest.mark.parametrize("name", ["MLASERVE_API_KEY", "VLLM_API_KEY"])
def test_a_key_variable_must_hold_a_key(name, monkeypatch):
    for empty in ("", " \n"):
        monkeypatch.setenv(name, empty)
        assert faults("m") == [f"{name} is set but empty; unset it to serve without a key"]
    assert configs("m --api-key typed")[1].api_key == ["typed"]
    monkeypatch.setenv(name, "from-a-file\n")
    assert configs("m")[1].api_key == ["from-a-file"]


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "flags.md").read_text()
    flags = [spellings.split()[0] for group in (ENGINE_FLAGS | SERVING_FLAGS).values() for spellings, *_ in group]
    flags += [f"--{entry.partition(',')[0]}" for entry in foreign._IGNORED]
    for command in (bench, chat):
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        flags += re.findall(r"--[a-z][a-z-]+", parser.format_usage())
    assert [flag for flag in flags if not re.search(rf"`--(no-)?{flag[2:]}[` ]", manual)] == []
