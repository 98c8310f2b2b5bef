"""One class for each block of models/description.py. kernels/python/records.cpp reads them."""

from paceline.models.description import Experts, Layer, Mlp, Norm, SelfAttention
from paceline.runners.cpu.matrices import Packer


class PackedNorm:
    def __init__(self, norm: Norm, packer: Packer) -> None:
        self.weight, self.eps = packer.vector(norm.weight), norm.eps


class PackedAttention:
    def __init__(self, block: SelfAttention, packer: Packer) -> None:
        self.description = block
        self.query_key_value = packer.matrix(block.query, block.key, block.value)
        self.bias = packer.vector(*block.biases) if block.biases else None
        norms = block.head_norms
        self.query_norm = norms and PackedNorm(Norm(norms.query, norms.eps), packer)
        self.key_norm = norms and PackedNorm(Norm(norms.key, norms.eps), packer)
        self.output = packer.matrix(block.output)


class PackedMlp:
    def __init__(self, block: Mlp, packer: Packer) -> None:
        self.description = block
        self.gate_up = packer.matrix(block.gate, block.up, alternate=True)
        self.down = packer.matrix(block.down)


class PackedExperts:
    def __init__(self, block: Experts, packer: Packer) -> None:
        self.description = block
        # The router is small, and an error in it sends a token to another expert altogether.
        self.router = packer.matrix(block.router, exact=True)
        self.experts = [PackedMlp(expert, packer) for expert in block.experts]


class PackedLayer:
    def __init__(self, layer: Layer, packer: Packer) -> None:
        self.description = layer
        self.mixer_norm = PackedNorm(layer.mixer_norm, packer)
        self.mixer = PackedAttention(layer.mixer, packer)
        self.feed_forward_norm = PackedNorm(layer.feed_forward_norm, packer)
        block = layer.feed_forward
        self.feed_forward = (
            PackedMlp(block, packer) if isinstance(block, Mlp) else PackedExperts(block, packer)
        )
