apiVersion: v2
name: rlhfuse
description: The operator that trains language models from RLHFJob manifests.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.31.0-0"
