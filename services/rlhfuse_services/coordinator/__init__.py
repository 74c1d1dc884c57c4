"""The one training loop, and the run's folder. Runs without torch."""
