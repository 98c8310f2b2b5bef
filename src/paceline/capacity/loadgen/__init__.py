"""Plays a workload against a live server."""
