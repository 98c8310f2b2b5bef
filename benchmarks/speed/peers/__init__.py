"""The engines that Paceline is compared with.

`install` runs in Paceline's environment. The other modules are run inside a peer's own, and so
import nothing from Paceline.
"""
