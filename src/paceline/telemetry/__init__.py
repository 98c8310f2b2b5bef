"""What the engine has done: metrics, recent history, and the run file with its summary."""
