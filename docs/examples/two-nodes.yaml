# One engine on two nodes of eight GPUs, as a LeaderWorkerSet. docs/deployment.md says what the cluster needs.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: hy3}
spec:
  replicas: 1 # engines
  startupPolicy: LeaderCreated # the leader cannot be ready before its worker has started
  leaderWorkerTemplate:
    size: 2 # nodes of each
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: # the leader's too: only LWS_WORKER_INDEX differs
      spec:
        terminationGracePeriodSeconds: 640 # the preStop sleep, --shutdown-timeout and a margin
        initContainers:
          # A new leader's name may be unknown for a while, or still give its predecessor's address.
          - name: find-leader
            image: &image registry.example.com/mlaserve:0.1.0
            env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
            command:
              - bash
              - -c
              - |
                if [ "$LWS_WORKER_INDEX" = 0 ]; then
                  until getent ahostsv4 "$LWS_LEADER_ADDRESS" | grep -qwF "$POD_IP"; do sleep 1; done
                else
                  until timeout 2 bash -c ": </dev/tcp/$LWS_LEADER_ADDRESS/29501"; do sleep 5; done
                fi
        containers:
          - name: server
            image: *image
            args:
              - tencent/Hy3-preview
              - --served-model-name=hy3
              - --reasoning-parser=hy_v3
              - --data-parallel-size=2
              - --tensor-parallel-size=8
              - --enable-expert-parallel
              - --all2all-backend=all_to_all
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --log-format=json
            env: [{name: MLASERVE_API_KEY, valueFrom: {secretKeyRef: {name: hy3, key: api-key}}}]
            ports: [{name: http, containerPort: 8000}]
            resources: {limits: {amd.com/gpu: 8}}
            startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 360}
            readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
            livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 6}
            lifecycle: {preStop: {exec: {command: [sleep, "10"]}}} # until the Service has stopped sending requests
            volumeMounts:
              - {name: models, mountPath: /root/.cache/huggingface}
              - {name: cache, mountPath: /cache}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: models, persistentVolumeClaim: {claimName: models}}
          - {name: cache, persistentVolumeClaim: {claimName: mlaserve-cache}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: hy3-api} # the controller makes a headless Service under the set's own name
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: hy3
    leaderworkerset.sigs.k8s.io/worker-index: "0" # only leaders serve requests
  ports: [{name: http, port: 8000, targetPort: http}]
