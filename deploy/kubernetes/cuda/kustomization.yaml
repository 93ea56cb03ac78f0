apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu
images:
  - name: localhost/headrace
    newTag: cuda
patches:
  - path: deployment.yaml
