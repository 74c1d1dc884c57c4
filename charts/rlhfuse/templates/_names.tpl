{{- define "rlhfuse.name" -}}
{{ contains "rlhfuse" .Release.Name | ternary .Release.Name (printf "%s-rlhfuse" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "rlhfuse.selector" -}}
app.kubernetes.io/name: rlhfuse
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "rlhfuse.labels" -}}
{{ include "rlhfuse.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ KIND). */}}
{{- define "rlhfuse.image" -}}
{{- $root := first . }}
{{- $registry := required "set image.registry to where `make images REGISTRY=...` pushed the images" $root.Values.image.registry }}
{{- printf "%s/rlhfuse-%s:%s" (trimSuffix "/" $registry) (last .) ($root.Values.image.tag | default $root.Chart.AppVersion) }}
{{- end }}

{{- define "rlhfuse.pullSecrets" -}}
[{{ range .Values.image.pullSecrets }}{name: {{ quote . }}},{{ end }}]
{{- end }}

{{- define "rlhfuse.roleKind" -}}
{{ eq .Values.scope "cluster" | ternary "ClusterRole" "Role" }}
{{- end }}

{{/* The head of a role or a binding in the release's scope. Takes (list $ SUFFIX). */}}
{{- define "rlhfuse.scopedMetadata" -}}
{{- $root := first . -}}
name: {{ include "rlhfuse.name" $root }}-{{ last . }}
{{- if eq $root.Values.scope "namespace" }}
namespace: {{ $root.Release.Namespace | quote }}
{{- end }}
labels:
  {{- include "rlhfuse.labels" $root | nindent 2 }}
{{- end }}
