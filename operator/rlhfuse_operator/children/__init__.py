"""The objects that a job should have, as pure functions of the job and the chart's settings."""
