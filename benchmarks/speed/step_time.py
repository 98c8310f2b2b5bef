"""Where a running server's time has gone, from its own metrics."""

from http.client import HTTPConnection

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.server import Server


def seconds_so_far(server: Server) -> dict[str, float]:
    """All but "HTTP" add up to the engine's busy time. That thread works beside the steps."""
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    totals = {
        family.name: {label: s.value for s in family.samples for label in s.labels.values()}
        for family in text_string_to_metric_families(text)
    }
    kernels, engine = totals["paceline_kernel_seconds"], totals["paceline_engine_seconds"]
    event_loop = min(psutil.Process(server.pid).threads(), key=lambda t: t.id != server.pid)
    return {
        "matmul": kernels["matmul"],
        "attention": kernels["attention"],
        "other kernels": kernels["rest"],
        "sampling": kernels["sampling"],
        "scheduling": engine["plan"],
        "hand-over": engine["deliver"] + engine["run"] - sum(kernels.values()),
        "HTTP": event_loop.user_time + event_loop.system_time,
    }
