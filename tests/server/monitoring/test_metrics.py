import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving import read_reply, wait_until


@pytest.fixture
def two_requests(serve, tiny_model):
    """A server that has served two, its metrics while one of them waited, and their timings."""
    server = serve(tiny_model(), max_num_seqs=1, kv_cache_tokens=512, served_model_name="m")
    server.gate.hold()
    with ThreadPoolExecutor() as pool:
        pending = pool.map(lambda _: server.complete([9] * 40, max_tokens=5, ignore_eos=True), "ab")
        server.wait_for("requests_open", 2)
        server.gate.allow(2)
        server.gate.wait_until_held()
        busy = server.metrics()
        server.gate.allow()
        timings = [reply.json()["timing"] for reply in pending]
    return server, busy, timings


def test_the_series_count_what_happened(two_requests):
    server, busy, timings = two_requests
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


def test_tgis_and_vllms_names_show_the_same_events(two_requests):
    server, busy, timings = two_requests
    server.http.post("/generate", json={})
    metrics = server.metrics()
    server.gate.hold()
    with server.send("leaves"):
        server.gate.wait_until_held()
    wait_until(lambda: server.awaited == 0)
    server.gate.allow()
    server.wait_for('tgi_request_failure{err="dropped"}', 1)

    def vllm(name, more=""):
        return f'vllm:{name}{{engine="0",model_name="m"{more}}}'

    def seconds(part):
        return sum(timing[part] for timing in timings) / 1000

    expected = {
        "tgi_queue_size": 1,
        "tgi_batch_current_size": 1,
        "tgi_batch_current_max_tokens": 48,
        "tgi_request_count": 2,
        vllm("num_requests_running"): 1,
        vllm("num_requests_waiting"): 1,
        vllm("kv_cache_usage_perc"): 48 / 512,
        'vllm:cache_config_info{engine="0",block_size="16",num_gpu_blocks="32"}': 1,
    }
    assert {name: busy[name] for name in expected} == expected
    assert server.metrics()[vllm("request_success_total", ',finished_reason="abort"')] == 1
    expected = {
        "tgi_request_count": 3,
        "tgi_request_success": 2,
        'tgi_request_failure{err="validation"}': 1,
        'tgi_batch_inference_count{method="prefill"}': 2,
        'tgi_batch_inference_duration_count{method="decode"}': 8,
        'tgi_batch_inference_duration_sum{method="decode"}': seconds("decode_ms"),
        "tgi_request_input_length_sum": 80,
        "tgi_request_max_new_tokens_sum": 10,
        "tgi_request_validation_duration_count": 2,
        "tgi_request_queue_duration_sum": seconds("queue_ms"),
        "tgi_request_mean_time_per_token_duration_sum": metrics["inference_seconds_sum"] / 5,
        vllm("prompt_tokens_total"): 80,
        vllm("prefix_cache_hits_total"): 32,
        vllm("generation_tokens_total"): 10,
        vllm("request_success_total", ',finished_reason="length"'): 2,
        vllm("request_max_num_generation_tokens_sum"): 10,
        vllm("inter_token_latency_seconds_bucket", ',le="+Inf"'): 8,
        vllm("time_to_first_token_seconds_sum"): seconds("ttft_ms"),
        vllm("request_decode_time_seconds_sum"): (
            metrics["request_seconds_sum"] - seconds("ttft_ms")
        ),
        vllm("request_inference_time_seconds_sum"): (
            metrics[vllm("request_prefill_time_seconds_sum")]
            + metrics[vllm("request_decode_time_seconds_sum")]
        ),
        vllm("request_time_per_output_token_seconds_sum"): (
            (metrics["request_seconds_sum"] - seconds("ttft_ms")) / 4
        ),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_prometheus_can_read_any_model_name(serve, tiny_model):
    name = 'a "b"\\c\né'
    text = serve(tiny_model(), served_model_name=name).http.get("/metrics").text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert {s.labels["model_name"] for s in samples if "model_name" in s.labels} == {name}


def test_the_docs_list_exactly_the_series_that_exist(server):
    text = server.http.get("/metrics").text
    names = re.findall(r"^# TYPE ((?:paceline_|tgi_|vllm:)\w+)", text, re.MULTILINE)
    tables = (Path(__file__).parents[3] / "docs/metrics.md").read_text().split("## Queries")[0]
    assert set(re.findall(r"`((?:paceline_|tgi_|vllm:)\w+)", tables)) == set(names)
    assert len(names) == len(set(names))


def test_vllms_and_tgis_times_include_the_steps_that_a_request_sat_out(serve, tiny_model):
    server = serve(tiny_model(), threads=1, served_model_name="m", kv_cache_tokens=128)
    server.gate.hold()
    waiting = [server.send(letter * 40, max_tokens=60, ignore_eos=True) for letter in "ab"]
    server.wait_for("requests_open", 2)
    server.gate.allow()
    timings = [json.loads(read_reply(connection)[1])["timing"] for connection in waiting]
    assert any(timing["preemptions"] and timing["paused_ms"] for timing in timings)
    metrics = server.metrics()
    least = metrics["inference_seconds_sum"] + metrics["paused_seconds_sum"]
    inference = metrics['vllm:request_inference_time_seconds_sum{engine="0",model_name="m"}']
    assert least <= inference == metrics["tgi_request_inference_duration_sum"]
    assert inference <= metrics["request_seconds_sum"] - metrics["queue_seconds_sum"]
