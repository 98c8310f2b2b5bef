"""A job's rows on Ray Data."""
