"""Schemathesis makes requests from the server's own OpenAPI document, valid ones and not.

For a long search: FUZZ_EXAMPLES=100 make test ARGS="tests/server/test_reference.py --timeout 0"
"""

import os
import subprocess
import sys


def test_no_request_gets_a_500(serve, tiny_model, tmp_path, caplog):
    server = serve(tiny_model(), max_model_len=400, threads=1, data_dir=str(tmp_path / "data"))
    examples = os.environ.get("FUZZ_EXAMPLES")
    options = {
        "--checks": "not_a_server_error",
        "--phases": "examples,coverage,fuzzing,stateful" if examples else "examples,fuzzing",
        "--max-examples": examples or "4",
        "--seed": "0",
        "--generation-database": "none",
        "--suppress-health-check": "all",
    }
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
    fuzzing = subprocess.run(
        [*command, "run", f"{server.url}/openapi.json", *map("=".join, options.items())],
        cwd=tmp_path,  # where it keeps its cache
        env=os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    print(fuzzing.stdout, fuzzing.stderr)
    assert fuzzing.returncode == 0
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    counts = server.metrics()  # a step that fails in a stream has a status of 200
    assert counts['requests_total{outcome="completed"}'] > counts["failed_steps_total"] == 0
