"""The manifest, the command line, data readers and planning. Nothing here imports torch."""
