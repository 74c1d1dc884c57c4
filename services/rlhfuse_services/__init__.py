"""The processes of a job: the coordinator, and workers that host services."""
