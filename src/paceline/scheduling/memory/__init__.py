"""What sequences keep between steps, and the prefix cache. The scheduler knows only `manager`.

`pool` owns the blocks, and `attention` and `recurrent` have the rules of each `kind` of memory.
"""

from paceline.scheduling.memory.kind import blocks_for
from paceline.scheduling.memory.manager import CacheManager

__all__ = ["CacheManager", "blocks_for"]
