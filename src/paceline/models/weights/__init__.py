"""A model's weights, read a few rows at a time from whatever stores them."""
