{{- if .Values.userRoles }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "rlhfuse.roleKind" . }}
metadata:
  {{- include "rlhfuse.scopedMetadata" (list . "viewer") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [rlhfuse.io], resources: [rlhfjobs, rlhfjobs/status], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "rlhfuse.roleKind" . }}
metadata:
  {{- include "rlhfuse.scopedMetadata" (list . "editor") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [rlhfuse.io], resources: [rlhfjobs], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
  - {apiGroups: [rlhfuse.io], resources: [rlhfjobs/status], verbs: [get]}
{{- end }}
