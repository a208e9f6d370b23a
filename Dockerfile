# One image for MI300X and MI355:  docker build -t mlaserve .
# For NVIDIA GPUs:                 docker build -t mlaserve --build-arg GPU=cuda .
# On another base:                 docker build -t mlaserve --build-arg ROCM_BASE=rocm/pytorch:TAG .
ARG GPU=rocm
ARG ROCM_BASE=rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0
ARG CUDA_BASE=pytorch/pytorch:2.10.0-cuda12.8-cudnn9-devel

FROM ${ROCM_BASE} AS rocm
# Without it, RCCL rejects hosts with older GPU firmware.
ENV HSA_NO_SCRATCH_RECLAIM=1
# Mooncake links these.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*

FROM ${CUDA_BASE} AS cuda
# This base keeps torch in the system's Python.
ENV PIP_BREAK_SYSTEM_PACKAGES=1

# hadolint ignore=DL3006
FROM ${GPU}
ARG GPU
COPY pyproject.toml README.md LICENSE /opt/mlaserve/
COPY kernels /opt/mlaserve/kernels
COPY models /opt/mlaserve/models
COPY server /opt/mlaserve/server
COPY scripts/image /opt/mlaserve/image
RUN /opt/mlaserve/image/install.sh "${GPU}" && install -d -m 1777 /cache

# A volume on /cache keeps compiled kernels and tuning files. Downloads go where vLLM's image has them.
ENV MLASERVE_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HOME=/root/.cache/huggingface
WORKDIR /workspace
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=20s --start-period=60m CMD ["python3", "/opt/mlaserve/image/healthcheck.py"]
ENTRYPOINT ["/opt/mlaserve/image/entrypoint.sh"]
CMD ["--help"]
