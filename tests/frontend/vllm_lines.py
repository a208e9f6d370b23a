"""Two command lines that people run vLLM with, less the program's name."""

KIMI = (
    "--model Kimi-K2-Thinking --port 22234 --served-model-name kimi-k2 --trust-remote-code --max-model-len 100K "
    "--max-num-seqs 256 --tensor-parallel-size 4 --data-parallel-size 2 --enforce-eager --load-format fastsafetensors"
)
R1 = (
    "amd/DeepSeek-R1-0528-MXFP4-Preview --host localhost --port 8989 --swap-space 64 --disable-log-requests "
    "--dtype auto --tensor-parallel-size 4 --max-num-seqs 32 --distributed-executor-backend mp --trust-remote-code "
    """--block-size 1 --compilation-config='{"cudagraph_mode":"FULL","splitting_ops":[]}' """
    "--gpu-memory-utilization 0.95 --max-model-len 70000 --kv-cache-dtype fp8 --max-seq-len-to-capture 1024 "
    "--max-num-batched-tokens 163840 --async-scheduling"
)
