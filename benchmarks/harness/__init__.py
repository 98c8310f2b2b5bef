"""What the benchmarks share: a server, a client and prompts."""
