"""`rlhfuse plan`: predicts a job on each layout of its workers, and recommends one."""
