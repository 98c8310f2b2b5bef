"""Decides between several models, as purely as each one's scheduler decides within it.

`turns` says whose step is next on the threads, and `residency` whose weights are in memory.
"""
