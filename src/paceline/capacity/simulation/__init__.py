"""The server's scheduler on a virtual clock, and a search of its settings."""
