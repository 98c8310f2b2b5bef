"""The requests that clients will send: synthetic traffic, workload files and traces."""
