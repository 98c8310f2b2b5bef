"""`--quantization int4`: weights rounded so that the error is least where real inputs are large.

The model is packed twice, in the same memory. The first packing is plain. It writes some text, and
each matrix keeps samples of its inputs meanwhile. The second packing is fitted to those.
"""
