"""Runs transformers' model classes on packed tokens. Generation, scoring and training share this code."""
