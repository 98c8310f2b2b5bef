"""Runs, comparisons and plans as text for a terminal."""
