"""gpt-oss: sliding and full layers in turn, attention sinks, biases throughout, and experts with a
clamped SwiGLU. A layer stores all of its experts in two tensors, where gate and up alternate."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import (
    ClampedSwiglu,
    Experts,
    Mlp,
    ModelDescription,
    SelfAttention,
    Weight,
)
from paceline.models.families import llama

ARCHITECTURES = ("GptOssForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def describe(config: Config) -> ModelDescription:
    config.refuse_other_than({"attention_bias": (True,)})
    model = llama.decoder(config, attention, experts)
    if "quantization_config" not in config:
        return model
    # So that its size is judged rightly before the download
    mlps = (mlp for block in model.expert_blocks for mlp in block.experts)
    matrices = (matrix for mlp in mlps for matrix in (mlp.gate, mlp.up, mlp.down))
    return replace(model, stored_types=dict.fromkeys(matrices, "MXFP4"))


def attention(config: Config, index: int) -> SelfAttention:
    plain = llama.attention(config, index)
    return replace(
        plain,
        biases=tuple(map(llama.bias_of, plain.projections)),
        output_bias=llama.bias_of(plain.output),
        sinks=Weight(f"model.layers.{index}.self_attn.sinks", (plain.heads,)),
        window=llama.window(config) if llama.slides(config, index, index % 2 == 0) else None,
    )


def experts(config: Config, index: int) -> Experts:
    count = config.count("num_local_experts", most=llama.MAX_EXPERTS)
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    prefix = f"model.layers.{index}.mlp"
    in_mxfp4 = "quantization_config" in config
    config.section("quantization_config").refuse_other_than({"quant_method": ("mxfp4",)})
    activation = ClampedSwiglu(config.positive("swiglu_alpha"), config.positive("swiglu_limit"))

    def stacked(name: str, outputs: int, inputs: int) -> tuple[list[Weight], list[Weight]]:
        """Each expert's matrix and bias. Only MXFP4 has a row for each output, as is usual."""
        name = f"{prefix}.experts.{name}"
        if in_mxfp4:
            matrices = Weight(name, (count, outputs, inputs))
        else:
            matrices = Weight(name, (count, inputs, outputs), transposed=True)
        biases = Weight(f"{name}_bias", (count, outputs))
        return matrices.split(*[outputs] * count), biases.split(*[1] * count)

    def expert(gate_up: Weight, gate_up_bias: Weight, down: Weight, down_bias: Weight) -> Mlp:
        assert gate_up.rows is not None
        gate, up = (replace(gate_up, rows=gate_up.rows[first::2]) for first in (0, 1))
        return Mlp(gate, up, down, activation, gate_up_bias, down_bias)

    inputs = stacked("gate_up_proj", 2 * inner, hidden)
    router = Weight(f"{prefix}.router.weight", (count, hidden))
    return Experts(
        router=router,
        experts=tuple(map(expert, *inputs, *stacked("down_proj", hidden, inner))),
        experts_per_token=config.count("num_experts_per_tok", most=count),
        renormalize=True,
        router_bias=llama.bias_of(router),
    )
