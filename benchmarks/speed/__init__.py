"""Tokens a second against other engines, and what int8 costs in accuracy."""
