claim: triton-models
replicas: 1
strategy: {}
podLabels: {}
extraContainers: []
extraVolumes: []
