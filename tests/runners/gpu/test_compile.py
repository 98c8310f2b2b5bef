import json
import os
import subprocess
import sys

LEAST_SHARED_BYTES = 99 * 1024  # that any GPU since Ampere offers a program


def test_the_launch_compiles_every_kernel_for_sm_90_and_steps_need_no_more(
    tiny_model, tmp_path, request
):
    folder = tiny_model(
        family="qwen3", num_hidden_layers=1, head_dim=128, num_key_value_heads=1, vocab_size=16_400
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.runners.gpu.compile_only", folder, "90"]
    printed = subprocess.check_output(command, env=environment, cwd=request.config.rootpath)
    report = json.loads(printed)
    kernels = report["kernels"]
    assert sorted(kernel["name"] for kernel in kernels) == [
        *("_merge_partials", "_paged_attention", "_paged_attention", "_pick", "_process_logits"),
        *("_rms_norm", "_rope_and_store_kv", "_silu_and_mul"),
    ]
    assert report["at_launch"] == len(kernels)
    for kernel in kernels:
        assert kernel["binary_bytes"] > 0
        assert kernel["shared_bytes"] <= LEAST_SHARED_BYTES
        assert kernel["tensor_cores"] == (kernel["name"] == "_paged_attention")
