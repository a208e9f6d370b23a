# Two prefill servers and a decode server of eight GPUs each, behind vllm-router. docs/fleet.md explains it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: r1-prefill}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # the old pod holds the GPUs
  progressDeadlineSeconds: 3900
  selector: {matchLabels: {app: r1, role: prefill}}
  template:
    metadata: {labels: {app: r1, role: prefill}}
    spec:
      terminationGracePeriodSeconds: 640 # the preStop sleep, --shutdown-timeout and a margin
      containers:
        - name: server
          image: registry.example.com/mlaserve:0.1.0
          args:
            - deepseek-ai/DeepSeek-R1
            - --served-model-name=r1
            - --reasoning-parser=deepseek_r1
            - --kv-cache-dtype=fp8
            - --tensor-parallel-size=8
            - --kv-offloading-size=500
            - --kv-transfer-config.kv_role=kv_producer
            - --kv-transfer-config.kv_connector=MooncakeConnector
            - --kv-transfer-config.kv_connector_extra_config.mooncake_protocol=tcp # rdma, once the pod has a card
            - --kv-transfer-config.kv_ip=$(POD_IP)
            - --kv-transfer-peers=10.244.0.0/16 # your cluster's range for pods
          env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          ports: [{name: http, containerPort: 8000}]
          resources: {requests: {memory: 640Gi}, limits: {amd.com/gpu: 8}}
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 6}
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}} # until the router has stopped sending requests
          volumeMounts:
            - {name: models, mountPath: /root/.cache/huggingface}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: r1-decode}
spec:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # the old pod holds the GPUs
  progressDeadlineSeconds: 3900
  selector: {matchLabels: {app: r1, role: decode}}
  template:
    metadata: {labels: {app: r1, role: decode}}
    spec:
      terminationGracePeriodSeconds: 640 # the preStop sleep, --shutdown-timeout and a margin
      containers:
        - name: server
          image: registry.example.com/mlaserve:0.1.0
          args:
            - deepseek-ai/DeepSeek-R1
            - --served-model-name=r1
            - --reasoning-parser=deepseek_r1
            - --kv-cache-dtype=fp8
            - --data-parallel-size=8
            - --enable-expert-parallel
            - --kv-transfer-config.kv_role=kv_consumer
            - --kv-transfer-config.kv_load_failure_policy=recompute
            - --kv-transfer-config.kv_connector=MooncakeConnector
            - --kv-transfer-config.kv_connector_extra_config.mooncake_protocol=tcp # rdma, once the pod has a card
            - --kv-transfer-config.kv_ip=$(POD_IP)
            - --kv-transfer-peers=10.244.0.0/16 # your cluster's range for pods
          env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          ports: [{name: http, containerPort: 8000}]
          resources: {requests: {memory: 256Gi}, limits: {amd.com/gpu: 8}}
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 6}
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}} # until the router has stopped sending requests
          volumeMounts:
            - {name: models, mountPath: /root/.cache/huggingface}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: r1-router}
spec:
  selector: {matchLabels: {app: r1, role: router}}
  template:
    metadata: {labels: {app: r1, role: router}}
    spec:
      serviceAccountName: r1-router
      containers:
        - name: router
          image: vllm/vllm-router:v0.1.17
          command:
            - vllm-router
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --prefill-policy=cache_aware
            - --decode-policy=power_of_two
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector
            - app=r1
            - role=prefill
            - --decode-selector
            - app=r1
            - role=decode
          env: [{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: r1}
spec:
  selector: {app: r1, role: router}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# The transfer engines ask for no key, so only the servers may reach each other's ports. The router gets HTTP.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: r1-servers}
spec:
  podSelector: &servers
    matchLabels: {app: r1}
    matchExpressions: [{key: role, operator: In, values: [prefill, decode]}]
  ingress:
    - from: [{podSelector: *servers}]
    - from: [{podSelector: {matchLabels: {app: r1, role: router}}}]
      ports: [{port: 8000}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: r1-router}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: r1-router}
rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: r1-router}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: r1-router}
subjects: [{kind: ServiceAccount, name: r1-router}]
