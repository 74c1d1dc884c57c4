"""The `rlhfuse schedule` command."""
