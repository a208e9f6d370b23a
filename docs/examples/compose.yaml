# A prefill server and a decode server on four MI355X each, behind vllm-router. docs/fleet.md explains it.
#   docker build -t mlaserve . && docker compose -f docs/examples/compose.yaml up
name: split

x-server: &server
  image: mlaserve
  devices: [/dev/kfd, /dev/dri]
  group_add: [video]
  security_opt: [seccomp=unconfined]
  shm_size: 16g
  ulimits: {memlock: -1}
  stop_grace_period: 630s # --shutdown-timeout and a margin
  volumes:
    - ${HOME}/.cache/huggingface:/root/.cache/huggingface
    - cache:/cache

services:
  prefill:
    <<: *server
    environment: {HIP_VISIBLE_DEVICES: "0,1,2,3"}
    networks: {private: {ipv4_address: 172.28.0.10}}
    command:
      - amd/DeepSeek-R1-0528-MXFP4-Preview
      - --served-model-name=r1
      - --reasoning-parser=deepseek_r1
      - --tensor-parallel-size=4
      - --kv-cache-dtype=fp8
      - --kv-offloading-size=200 # the conversations' earlier turns
      - --kv-transfer-config.kv_connector=MooncakeConnector
      - --kv-transfer-config.kv_role=kv_producer
      - --kv-transfer-config.kv_ip=172.28.0.10
      - --kv-transfer-config.kv_connector_extra_config.mooncake_protocol=tcp
      - --kv-transfer-peers=172.28.0.11

  decode:
    <<: *server
    environment: {HIP_VISIBLE_DEVICES: "4,5,6,7"}
    networks: {private: {ipv4_address: 172.28.0.11}}
    command:
      - amd/DeepSeek-R1-0528-MXFP4-Preview
      - --served-model-name=r1
      - --reasoning-parser=deepseek_r1
      - --tensor-parallel-size=4
      - --kv-cache-dtype=fp8
      - --kv-transfer-config.kv_connector=MooncakeConnector
      - --kv-transfer-config.kv_role=kv_consumer
      - --kv-transfer-config.kv_ip=172.28.0.11
      - --kv-transfer-config.kv_connector_extra_config.mooncake_protocol=tcp
      - --kv-transfer-config.kv_load_failure_policy=recompute
      - --kv-transfer-peers=172.28.0.10

  router:
    image: vllm/vllm-router:v0.1.17
    networks: {private: {ipv4_address: 172.28.0.2}}
    ports: ["127.0.0.1:8000:8000"] # the only port that is published
    depends_on:
      prefill: {condition: service_healthy}
      decode: {condition: service_healthy}
    command:
      - vllm-router
      - --host=0.0.0.0
      - --port=8000
      - --vllm-pd-disaggregation
      - --prefill=http://prefill:8000
      - --decode=http://decode:8000

networks:
  private:
    ipam: {config: [{subnet: 172.28.0.0/24}]}

volumes:
  cache:
