"""Unfinished samples and their KV caches, on their way from worker to worker."""
