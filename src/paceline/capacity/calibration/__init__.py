"""Measures a model's step cost on this machine, for `paceline calibrate`."""
