"""Runs steps on an NVIDIA GPU: PyTorch for the matrix products, and Triton for what lies between.

Start reading at `runner`. This file and `choice` import neither library.
"""
