apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
images:
  # No image is published. Build one, push it where your nodes can pull it, and name it here.
  - name: headrace
    newName: localhost/headrace
    newTag: cpu
