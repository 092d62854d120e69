# Redis and the Secret `batchwell` are yours to provide: see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - gateway.yaml
  # - autoscaling.yaml  # It needs KEDA and the Prometheus Operator.
images:
  - name: batchwell
    newName: registry.example.com/batchwell
    newTag: latest
configMapGenerator:
  # Add your predictors' files here. A change to any of them replaces the workers.
  - name: batchwell-models
    files: [batchwell.toml]
