"""Scoring samples: rewards, the reference and the critic's values."""
