"""The native kernels' runner, and the packed weights that it reads."""
