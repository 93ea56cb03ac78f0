apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: headrace
          args:
            - --model-path=Qwen/Qwen3-8B
            - --device=cuda # a pod that sees no GPU then fails, and does not serve slowly
            - --config=/etc/headrace/keys.yaml
            - --max-running-requests=128
            - --waiting-timeout=60
            - --running-timeout=600
          resources:
            limits:
              memory: 32Gi
              nvidia.com/gpu: "1"
