"""The options of `tiny_model` that give a random checkpoint of each family, and of its variants."""

# No size is a multiple of a tile, so a bias or a norm that is padded wrongly shows.
SIZES = {
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "head_dim": 22,
    "vocab_size": 301,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0, 2.5, 3.0],
    "long_factor": [1.0, 1.3, 2.1, 3.0, 5.5, 9.0, 17.0, 30.0],
}
MINISTRAL_ROPE = YARN | {"rope_theta": 50_000.0, "llama_4_scaling_beta": 0.4}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50_000.0},
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 35,
}
# Gemma 4 does not scale its scores down, so smaller heads keep them as large as the others'.
_GEMMA4 = {"head_dim": 6, "global_head_dim": 18, "tie_word_embeddings": True, "pad_token_id": None}
FAMILIES = {
    "llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "mistral": {"family": "mistral", "sliding_window": 21},
    "qwen2": {"family": "qwen2", "dtype": "bfloat16", "tie_word_embeddings": True},
    "qwen3": {
        "family": "qwen3",
        "dtype": "bfloat16",
        "use_sliding_window": True,
        "sliding_window": 131,
        "max_window_layers": 1,
    },
    "yarn": {"family": "qwen3", "rope_parameters": YARN},
    "phi3": {
        "family": "phi3",
        "hidden_size": 132,  # its config in transformers takes a head to be a share of this
        "initializer_range": 0.077,  # so that its products are as large as the others'
        "original_max_position_embeddings": 64,
        "rope_parameters": LONGROPE,
        "sliding_window": 47,
        "pad_token_id": None,
    },
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_hidden_layers": 4,  # only the second has experts
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 19,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 37,
        "norm_topk_prob": False,
    },
    "smollm3": {
        "family": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "pad_token_id": None,
    },
    "granite": {"family": "granite", "tie_word_embeddings": True, **MULTIPLIERS},
    "granitemoe": {
        "family": "granitemoe",
        "dtype": "bfloat16",
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        **MULTIPLIERS,
    },
    "qwen3_5": {"family": "qwen3_5_text", "linear_num_value_heads": 6, **_QWEN3_5},
    "qwen3_5_moe": {
        "family": "qwen3_5_moe_text",
        "linear_num_value_heads": 3,
        "linear_conv_kernel_dim": 3,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 37,
        "shared_expert_intermediate_size": 67,
        **_QWEN3_5,
    },
    "gemma3": {
        "family": "gemma3_text",
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "sliding_window": 21,
        "query_pre_attn_scalar": 90,
        "rope_parameters": GEMMA3_ROPES,
        "pad_token_id": None,
    },
    "gemma4_e": {
        "family": "gemma4_text",
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "sliding_window": 21,
        "hidden_size_per_layer_input": 21,
        "vocab_size_per_layer_input": 301,
        "final_logit_softcapping": 3.0,
        **_GEMMA4,
    },
    "gemma4_moe": {
        "family": "gemma4_text",
        "sliding_window": 21,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 37,
        **_GEMMA4,
    },
    "gemma4_unified": {
        "family": "gemma4_unified_text",
        "sliding_window": 1,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 3,
        **_GEMMA4,
    },
    "gpt_oss": {
        "family": "gpt_oss",
        "sliding_window": 21,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.1,
        "rope_parameters": YARN | {"truncate": False},
    },
    "lfm2": {
        "family": "lfm2",
        "hidden_size": 150,  # more channels than one item of state has
        "initializer_range": 0.07,
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_multiple_of": 7,
        "block_ffn_dim_multiplier": 1.5,
        "pad_token_id": None,
    },
    "ministral3": {"family": "ministral3", "rope_parameters": MINISTRAL_ROPE, "pad_token_id": None},
}
