"""Measurements of Paceline. Run each from the checkout as `python -m benchmarks.NAME`."""
