"""The GPU runner."""
