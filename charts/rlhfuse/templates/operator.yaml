{{- $template := deepCopy (.Values.jobs.podTemplate | default dict) }}
{{- with include "rlhfuse.pullSecrets" . | fromYamlArray }}
{{- $template = mergeOverwrite $template (dict "spec" (dict "imagePullSecrets" (concat (dig "spec" "imagePullSecrets" list $template) .))) }}
{{- end }}
{{- $settings := dict
  "watchNamespace" (eq .Values.scope "namespace" | ternary .Release.Namespace nil)
  "operatorNamespace" .Release.Namespace
  "operatorLabels" (include "rlhfuse.selector" . | fromYaml)
  "cpuImage" (include "rlhfuse.image" (list . "cpu"))
  "cudaImage" (include "rlhfuse.image" (list . "cuda"))
  "imagePullPolicy" .Values.image.pullPolicy
  "networkPolicy" .Values.jobs.networkPolicy
  "storage" .Values.jobs.storage
  "podTemplate" $template
  | toPrettyJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rlhfuse.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rlhfuse.labels" . | nindent 4 }}
data:
  settings.json: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rlhfuse.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rlhfuse.labels" . | nindent 4 }}
spec:
  # Jobs train on while it is away, so one is enough.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "rlhfuse.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rlhfuse.labels" . | nindent 8 }}
      annotations:
        {{- merge (dict "rlhfuse.io/settings" (sha256sum $settings)) .Values.operator.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rlhfuse.name" . }}-operator
      imagePullSecrets: {{ include "rlhfuse.pullSecrets" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values.operator $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "rlhfuse.image" (list . "operator") }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -P, -m, rlhfuse_operator, /etc/rlhfuse/settings.json, "--host=$(POD_IP)", --port=8081]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # Without it kopf names itself after its user, who is not in /etc/passwd.
            - {name: POD_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: health, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: settings, mountPath: /etc/rlhfuse, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: {{ include "rlhfuse.name" . }}-operator}
