"""Peak memory of `paceline batch` and `paceline decide` as their input grows.

python -m benchmarks.jobs.memory MODEL [--rows 10000 100000]

A model with tiny weights shows the job's own memory best, and takes the least time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The cache fills in the shorter run too, so that all of any growth is the job's.
_OPTIONS = ("--kv-cache-tokens", "8192")


def _write_input(command: str, path: Path, rows: int) -> list[str]:
    """Gives the options that go with the file."""
    texts = (f"Order {n * 7919 % rows} has not come, and I want my money back" for n in range(rows))
    with path.open("w") as file:
        if command == "batch":
            file.writelines(json.dumps({"prompt": text, "max_tokens": 4}) + "\n" for text in texts)
            return []
        file.write("text,label\n")
        file.writelines(f'"{text}",{n % 2}\n' for n, text in enumerate(texts))
        return ["--column", "text", "--question", "Refund?"]


def _peak_mib(arguments: list[str]) -> float:
    command = [sys.executable, "-m", "paceline.cli.main", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(f"the job failed:\n{log.read()}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--commands", nargs="+", default=["batch", "decide"])
    given = parser.parse_args()
    print("| Command | Rows | Peak memory | Against the first | Rerun of the finished job | Time |")
    print("|---|---:|---:|---:|---:|---:|")
    for command in given.commands:
        first_mib = None
        for rows in given.rows:
            with tempfile.TemporaryDirectory() as folder:
                arguments = [command, f"{folder}/in", "-o", f"{folder}/out", "--model", given.model]
                arguments += [*_write_input(command, Path(folder, "in"), rows), *_OPTIONS]
                began = time.perf_counter()
                mib = _peak_mib(arguments)
                seconds, rerun_mib = time.perf_counter() - began, _peak_mib(arguments)
            first_mib = first_mib or mib
            cells = f"{rows:,} | {mib:.0f} MiB | {mib / first_mib:.2f}x | {rerun_mib:.0f} MiB"
            print(f"| `{command}` | {cells} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
