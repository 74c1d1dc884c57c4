"""Versioned weights, and their way from worker to worker."""
