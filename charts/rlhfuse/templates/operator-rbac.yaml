apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rlhfuse.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rlhfuse.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "rlhfuse.roleKind" . }}
metadata:
  {{- include "rlhfuse.scopedMetadata" (list . "operator") | nindent 2 }}
rules:
  - {apiGroups: [rlhfuse.io], resources: [rlhfjobs], verbs: [get, list, watch, delete]}
  # "finalizers" lets a child hold up its job's foreground deletion. The operator adds none.
  - {apiGroups: [rlhfuse.io], resources: [rlhfjobs/status, rlhfjobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [services, persistentvolumeclaims], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  {{- if .Values.jobs.networkPolicy }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "rlhfuse.roleKind" . }}Binding
metadata:
  {{- include "rlhfuse.scopedMetadata" (list . "operator") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ include "rlhfuse.roleKind" . }}
  name: {{ include "rlhfuse.name" . }}-operator
subjects:
  - kind: ServiceAccount
    name: {{ include "rlhfuse.name" . }}-operator
    namespace: {{ .Release.Namespace | quote }}
