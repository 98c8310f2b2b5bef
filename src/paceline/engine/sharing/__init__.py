"""Several models in one process, with one pool of threads and one bound on memory.

`budget` divides the memory, `launch` builds the engines, and `loops` runs their steps in turn.
"""
