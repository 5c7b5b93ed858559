"""One training run: its runner, checkpoints, loop, stopping rules and timing."""
