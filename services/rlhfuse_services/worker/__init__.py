"""A worker process: one gRPC server, one device, and the services of its roles."""
