"""Workloads, the simulator, the load generator, and the reports on their runs."""
