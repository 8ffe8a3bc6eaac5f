"""The optimiser, the step, the loop, checkpoints and logging."""
