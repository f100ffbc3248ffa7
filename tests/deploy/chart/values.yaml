claim: triton-models
podLabels: {}
extraContainers: []
extraVolumes: []
