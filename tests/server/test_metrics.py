import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families


def test_the_series_count_what_happened(serve, tiny_model):
    server = serve(tiny_model(), max_num_seqs=1, kv_cache_tokens=512)
    server.gate.hold()
    with ThreadPoolExecutor() as pool:
        pending = pool.map(lambda _: server.complete([9] * 40, max_tokens=5, ignore_eos=True), "ab")
        server.wait_for("requests_open", 2)
        server.gate.allow(2)
        server.gate.wait_until_held()
        busy = server.metrics()
        server.gate.allow()
        timings = [reply.json()["timing"] for reply in pending]
    server.complete("")

    gauges = ("sequences_running", "sequences_waiting", "kv_cache_used_tokens", "kv_cache_tokens")
    assert [busy[name] for name in gauges] == [1, 1, 48, 512]
    assert {timing["waited_for"] for timing in timings} == {None, "seats"}
    metrics = server.metrics()
    expected = {
        'requests_total{outcome="completed"}': 2,
        'refusals_total{status="400"}': 1,
        "request_prompt_tokens_sum": 80,
        "cached_tokens_total": 32,
        "prefill_tokens_total": 48,
        "output_tokens_total": 10,
        "ttft_seconds_count": 2,
        "gap_seconds_count": 8,
        'step_sequences_bucket{le="1.0"}': 10,
        'step_tokens_bucket{le="1.0"}': 8,
        'step_tokens_bucket{le="8.0"}': 9,
        "step_tokens_sum": 56,
        "queue_seconds_sum": sum(t["queue_ms"] for t in timings) / 1000,
        "inference_seconds_sum": sum(t["prefill_ms"] + t["decode_ms"] for t in timings) / 1000,
        "ttft_seconds_sum": sum(t["ttft_ms"] for t in timings) / 1000,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    for phase in ("plan", "run", "deliver"):
        assert metrics[f'engine_seconds_total{{phase="{phase}"}}'] > 0
    in_kernels = sum(value for name, value in metrics.items() if name.startswith("kernel_seconds"))
    assert 0 < in_kernels < metrics['engine_seconds_total{phase="run"}']


def test_the_docs_list_exactly_the_series_that_exist(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    names = {family.name + ("_total" if family.type == "counter" else "") for family in families}
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    listed = set(re.findall(r"^\| `(paceline_\w+)", page, re.MULTILINE))
    assert listed == {name for name in names if name.startswith("paceline_")}
