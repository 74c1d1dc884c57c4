"""The coordinator as a pod: it finds its workers by name, serves an HTTP API, and reports how it ended."""
