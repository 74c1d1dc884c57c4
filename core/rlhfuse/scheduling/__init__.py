"""Orders the tasks of pipelines that share devices."""
