"""The RLHFJob manifest: its schema, and how it is read."""
