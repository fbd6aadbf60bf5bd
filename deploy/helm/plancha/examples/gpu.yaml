# The image must be built with the extra `gpu`.
gpu: {enabled: true}
tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
