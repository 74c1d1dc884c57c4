"""A job on Kubernetes: what its pods and the operator agree on, and the commands that reach it."""
