"""Workloads, the simulator, and the runs that come out of it. Nothing here needs a model."""
