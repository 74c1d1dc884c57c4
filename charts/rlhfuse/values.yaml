image:
  # Where `make images` pushed rlhfuse-operator, rlhfuse-cpu and rlhfuse-cuda. Required.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must be in the operator's namespace and in each job's.
  pullSecrets: []

# "cluster" serves every namespace. "namespace" serves the release's own, and holds no right outside it.
scope: cluster

crd:
  # Upgraded with the chart, and kept when it is removed. Of several releases, one installs it.
  install: true

# Roles for people: rlhfuse-viewer and rlhfuse-editor, named after the release.
# With scope "cluster" they also extend Kubernetes' own view, edit and admin roles.
userRoles: true

jobs:
  # Closes each job's pods to all but each other, and its status port to all but the operator.
  networkPolicy: true
  # Defaults for a job's spec.storage: claimName, or size, accessMode and storageClassName.
  storage:
    size: 50Gi
    accessMode: ReadWriteOnce
  # Lies under every job's own templates: the place for a proxy, a hub mirror or a shared model cache.
  podTemplate:
    spec:
      # Set these to null where the platform assigns ids, as OpenShift does.
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch

operator:
  resources:
    requests: {cpu: 100m, memory: 200Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
