"""Sampling completions: the generation service and the embedded engine."""
