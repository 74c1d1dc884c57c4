"""What follows from a job and its pods, as pure functions."""
