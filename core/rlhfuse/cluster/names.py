"""Names, places and ports that the command line, the operator and the pods agree on."""

GROUP, VERSION, PLURAL = "rlhfuse.io", "v1alpha1", "rlhfjobs"
API_VERSION = f"{GROUP}/{VERSION}"

STORAGE_MOUNT = "/storage"
FILES_MOUNT = "/files"
WORKER_PORT = 50051
API_PORT = 8080

TLS_VARIABLE = "RLHFUSE_TLS"
"""The folder with the job's tls.crt and tls.key. Without it gRPC is not encrypted, which suits loopback alone."""
TLS_NAME = "job.rlhfuse.internal"
NEEDS_GPU_VARIABLE = "RLHFUSE_NEEDS_GPU"
MEMORY_LIMIT_VARIABLE = "RLHFUSE_MEMORY_LIMIT"
