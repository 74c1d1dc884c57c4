"""The Kubernetes operator: it turns an RLHFJob into pods, and what it sees of them into the job's status."""
