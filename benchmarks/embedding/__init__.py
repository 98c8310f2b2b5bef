"""Embedding speed, against the programs that a user could pick instead."""
