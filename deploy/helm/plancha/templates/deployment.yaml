{{- $hasPeers := include "plancha.hasPeers" . }}
{{- $hasGrpc := or .Values.grpc.enabled (eq .Values.probes.protocol "grpc") }}
{{- if and $hasPeers (not .Values.secrets.peerKey) (not .Values.secrets.existingSecret) }}
{{- fail "peers and disaggregation need secrets.peerKey, or secrets.existingSecret" }}
{{- end }}
{{- if and .Values.models (or $hasPeers $hasGrpc .Values.kvEvents.enabled) }}
{{- fail "gRPC, peers, disaggregation and kvEvents are for one model, so set model and not models" }}
{{- end }}
{{- with .Values.models }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "plancha.name" $ }}-models
  labels: {{- include "plancha.labels" $ | nindent 4 }}
data:
  models.yaml: {{ toJson (dict "models" .) | quote }}
{{- end }}
{{- range $role, $pool := include "plancha.pools" . | fromYaml }}
{{- $limits := .resources.limits | default dict }}
{{- if .gpu.enabled }}
{{- $_ := set .resources "limits" (merge (dict "nvidia.com/gpu" .gpu.count) $limits) }}
{{- end }}
{{- /* A new pod would wait for ever for what only the old one can give up. */}}
{{- $holdsClaim := and .cache.persistent (not .cache.existingClaim) (hasPrefix "ReadWriteOnce" .cache.accessMode) }}
{{- $stopsFirst := or .gpu.enabled (hasKey $limits "nvidia.com/gpu") $holdsClaim }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  labels: {{- include "plancha.labels" $ | nindent 4 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .probes.startupSeconds 300 }}
  strategy:
    rollingUpdate: {{ .rollingUpdate | default (dict "maxSurge" (ternary 0 1 $stopsFirst) "maxUnavailable" (ternary 1 0 $stopsFirst)) | toJson }}
  selector:
    matchLabels: {{- include "plancha.selector" $ | nindent 6 }}
      llm-d.ai/role: {{ $role }}
  template:
    metadata:
      labels: {{- include "plancha.labels" $ | nindent 8 }}
        llm-d.ai/role: {{ $role }}
        {{- with .podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/secrets: {{ toJson .secrets | sha256sum | quote }}
        {{- with .models }}
        checksum/models: {{ toJson . | sha256sum | quote }}
        {{- end }}
        {{- if .monitoring.scrapeAnnotations }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
        {{- end }}
        {{- with .podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .drain.delaySeconds .drain.timeoutSeconds 15 }}
      {{- if and .gpu.enabled .gpu.runtimeClassName }}
      runtimeClassName: {{ .gpu.runtimeClassName | quote }}
      {{- end }}
      imagePullSecrets: {{ toJson .image.pullSecrets }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: {{ .whenUnsatisfiable }}
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "plancha.selector" $ | nindent 14 }}
              llm-d.ai/role: {{ $role }}
      containers:
        - name: plancha
          image: {{ printf "%s:%s" .image.repository (.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .image.pullPolicy }}
          args:
            - {{ empty .models | ternary .model "--config=/etc/plancha/models.yaml" | quote }}
            - --host=0.0.0.0
            - --port=8000
            - --max-num-seqs={{ int .maxNumSeqs }}
            - --shutdown-timeout={{ int .drain.timeoutSeconds }}
            {{- if .gpu.enabled }}
            - --device=cuda
            {{- end }}
            {{- if $hasGrpc }}
            - --grpc-port=50051
            {{- end }}
            {{- if and $hasPeers (ne $role "decode") }}
            - --kv-peer-address=$(POD_IP):5600
            {{- end }}
            {{- if or .peers.enabled (eq $role "decode") }}
            - --kv-peers={{ include "plancha.name" $ }}-peers:5600
            {{- end }}
            {{- if .kvEvents.enabled }}
            - {{ print "--kv-events-config=" (toJson (dict "endpoint" .kvEvents.endpoint "topic" (print "kv@$(POD_IP)@" .model))) | quote }}
            {{- end }}
            {{- range .args }}
            - {{ ternary (toJson .) (toString .) (kindIs "float64" .) | quote }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOME, value: /cache}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          envFrom:
            - secretRef:
                name: {{ .secrets.existingSecret | default (include "plancha.name" $) | quote }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if $hasGrpc }}
            - {name: grpc, containerPort: 50051}
            {{- end }}
            {{- if and $hasPeers (ne $role "decode") }}
            - {name: kv-peers, containerPort: 5600}
            {{- end }}
          {{- $alive := dict "protocol" .probes.protocol "service" "" }}
          {{- $ready := dict "protocol" .probes.protocol "service" "vllm.grpc.engine.VllmEngine" }}
          startupProbe: {{- include "plancha.probe" $alive | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div .probes.startupSeconds 2 }}
          readinessProbe: {{- include "plancha.probe" $ready | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe: {{- include "plancha.probe" $alive | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: {seconds: {{ int .drain.delaySeconds }}}
          resources: {{ toJson .resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if .models }}
            - {name: models, mountPath: /etc/plancha, readOnly: true}
            {{- end }}
      volumes:
        - name: cache
          {{- if or .cache.existingClaim .cache.persistent }}
          persistentVolumeClaim:
            claimName: {{ .cache.existingClaim | default (include "plancha.name" $) | quote }}
          {{- else }}
          emptyDir: {sizeLimit: {{ .cache.size | quote }}}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if .models }}
        - {name: models, configMap: {name: {{ include "plancha.name" $ }}-models}}
        {{- end }}
{{- end }}
