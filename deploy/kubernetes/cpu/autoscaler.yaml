# Both metrics come from the rules in ../prometheus-adapter.yaml. Whichever asks for more pods wins.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: headrace
  labels:
    app.kubernetes.io/name: headrace
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: headrace
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: headrace_queue_pressure
        target:
          type: AverageValue
          averageValue: 500m
    # Pressure is 0 as soon as nobody waits. Alone, it would remove the very pods that emptied the queue.
    - type: Pods
      pods:
        metric:
          name: headrace_utilization
        target:
          type: AverageValue
          averageValue: 800m
  behavior:
    scaleUp:
      policies: # a new pod takes a while to load, and the queue stays long until then
        - type: Pods
          value: 2
          periodSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - type: Pods
          value: 1
          periodSeconds: 120
