apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace
  labels:
    app.kubernetes.io/name: headrace
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
