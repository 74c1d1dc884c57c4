# A claim for models, data and runs, and a pod through which `kubectl cp` reaches it. See docs/kubernetes.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
spec:
  accessModes: [ReadWriteOnce] # ReadWriteMany where your storage has it, so that a job can span nodes
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: shell
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: shell
      image: busybox:stable
      command: [sleep, "86400"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: shared, mountPath: /storage}
  volumes:
    - name: shared
      persistentVolumeClaim: {claimName: shared}
