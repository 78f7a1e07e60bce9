# kubectl apply --kustomize deploy/kubernetes, once the Secrets in docs/deploying.md are there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hermes-tasks
resources: [config.yaml, local.yaml, ssh.yaml, beat.yaml, flower.yaml]
images:
  - name: hermes-tasks
    newName: registry.example/hermes-tasks   # where you have pushed it
    newTag: 0.1.0
