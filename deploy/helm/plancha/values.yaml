# A Hub id, or a path on the cache volume.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# Several in place of that one, in each pod. An item is a name, or `model` and that model's own flags.
models: []
# More flags for `plancha serve`.
args: []
env: []
maxNumSeqs: 64
replicas: 1

image:
  # Build it from the Dockerfile, and push it to a registry of your own.
  repository: plancha
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The thread count follows the CPU limit, and the KV cache the memory limit.
resources:
  requests: {cpu: 4, memory: 8Gi}
  limits: {cpu: 4, memory: 8Gi}
nodeSelector: {}
tolerations: []
podAnnotations: {}
podLabels: {}
# DoNotSchedule makes the spread over hosts a rule.
whenUnsatisfiable: ScheduleAnyway

# A Deployment's maxSurge and maxUnavailable. By default a new pod starts before an old one stops,
# unless it needs what the old one holds: a GPU, or a claim of this chart's that is not shared.
rollingUpdate: {}

gpu:
  # Asks for `count` of nvidia.com/gpu, and passes --device=cuda.
  enabled: false
  # nvidia, where that is not the nodes' default runtime, as on k3s. EKS and GKE have no such class.
  runtimeClassName: ""
  count: 1

service:
  type: ClusterIP
  port: 8000
grpc:
  enabled: false
probes:
  # http or grpc
  protocol: http
  # For downloading and loading the model.
  startupSeconds: 1800
drain:
  # How long a stopping pod still takes requests, while proxies learn that it is going.
  delaySeconds: 10
  # How long requests then have to finish.
  timeoutSeconds: 120

cache:
  # With none, each pod downloads the model into an emptyDir.
  existingClaim: ""
  # Creates a claim that all pods share.
  persistent: false
  size: 50Gi
  storageClass: ""
  accessMode: ReadWriteMany

secrets:
  # One of your own, in place of these values, with any of the keys HF_TOKEN, VLLM_API_KEY and
  # PLANCHA_KV_PEER_KEY.
  existingSecret: ""
  hfToken: ""
  apiKey: ""
  # At least 16 characters. Peers and disaggregation need it.
  peerKey: ""

# Replicas fetch cached prefixes from each other.
peers:
  enabled: false

# Two pools in place of one. Each may set replicas, args, resources, nodeSelector and autoscaling.
disaggregation:
  enabled: false
  prefill: {}
  decode: {}

kvEvents:
  enabled: false
  # The default listens on the pod. Or name the router's subscriber: tcp://HOST:PORT.
  endpoint: tcp://*:5557

networkPolicy:
  enabled: true
  # Who may reach the API, as the `from` of a NetworkPolicy.
  proxy:
    - podSelector:
        matchLabels: {plancha/client: "true"}
  prometheus:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  # hpa needs prometheus-adapter, with the rule in files/prometheus-adapter.yaml. keda needs KEDA.
  kind: hpa
  minReplicas: 1
  maxReplicas: 8
  waitingPerReplica: 4
  # For KEDA.
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090

monitoring:
  scrapeAnnotations: true
  # These two need the Prometheus operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # Those that your Prometheus selects monitors and rules by.
  labels: {}

# Replays canaries, and exports how many answers have changed.
driftWatch:
  enabled: false
  # It has a run from `plancha drift record`, under the key run.jsonl.
  baselineConfigMap: ""
  canaries: 40
  intervalSeconds: 600
  # By default, this release's Service.
  url: ""
