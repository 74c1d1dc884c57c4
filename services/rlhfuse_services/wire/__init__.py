"""gRPC: encoding messages, calling workers, and guarding servers."""
