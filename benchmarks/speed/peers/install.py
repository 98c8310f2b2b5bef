"""Installs what a peer needs, and converts models for it. Both are kept, outside the checkout."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
HOME = "~/.cache/paceline-bench"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "CI": "true",
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def environment(folder: Path, packages: Sequence[str], without: str = "") -> tuple[Path, str]:
    """The Python of an environment that has `packages`, and the version of the first."""
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        print(f"Installing {packages[0]} in {folder}; this can take 15 minutes", file=sys.stderr)
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "install", "--quiet", *packages)
        if without:
            run(python, "-m", "pip", "uninstall", "--quiet", "--yes", without)
        ready.touch()
    ask = f"import importlib.metadata as m; print(m.version({packages[0]!r}))"
    return python, subprocess.check_output([python, "-c", ask], text=True).strip()


def package(home: Path, name: str, *options: str) -> Path:
    """A folder that has the package, to be put on this Python's path."""
    pip = (sys.executable, "-m", "pip", "install", "--quiet", *options)
    return made_once(home / name, lambda folder: run(*pip, "--target", folder, name))


def made_once(target: Path, make: Callable[[Path], object]) -> Path:
    """`make` writes a file or folder in a scratch folder. It becomes `target` only when it is
    whole, so interrupted work is never used."""
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        scratch = target.with_name(f"{target.name}.{os.getpid()}.partial")
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            make(scratch / target.name)
            (scratch / target.name).rename(target)
        finally:
            shutil.rmtree(scratch)
    return target


def run(*command: str | Path, variables: Mapping[str, str] | None = None) -> None:
    everything = {**os.environ, **NO_TELEMETRY, **(variables or {})}
    subprocess.run(command, check=True, cwd=CHECKOUT, env=everything, stdout=sys.stderr)
