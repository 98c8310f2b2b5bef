"""Gives each peer an environment of its own and its own copy of the model. Both are kept."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.models import Model

CHECKOUT = Path(__file__).parents[3]
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "CI": "true", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    command: Sequence[str]  # starts its worker, given the settings as one more argument


def llama_cpp(home: Path, model: Model) -> Peer:
    """pip compiles it for this machine. Prebuilt copies may lack AVX2, and run at half speed."""
    python, version = _environment(home / "llamacpp", ["llama-cpp-python", "gguf"])

    def convert(target: Path) -> None:
        _run(python, "-m", "benchmarks.speed.peers.write_gguf", model.folder, target)

    weights = _converted(home, model, "q8_0.gguf", convert)
    worker = [str(python), "-m", "benchmarks.speed.peers.run_llama_cpp", str(weights)]
    return Peer("llama.cpp", f"llama-cpp-python {version}", worker)


def openvino(home: Path, model: Model) -> Peer:
    python, version = _environment(home / "openvino", ["openvino-genai"])

    def convert(target: Path) -> None:
        packages = ["optimum-intel", "torch==2.13.0", "nncf", "openvino-tokenizers"]
        # The torchvision that comes along may not match torch, and then breaks the import.
        exporter, _ = _environment(home / "openvino-export", packages, without="torchvision")
        options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        command = exporter.with_name("optimum-cli")
        _run(command, "export", "openvino", "-m", model.folder, *options, target)

    weights = _converted(home, model, "openvino-int8", convert)
    worker = [str(python), "-m", "benchmarks.speed.peers.run_openvino", str(weights)]
    return Peer("OpenVINO", f"openvino-genai {version}", worker)


def _environment(folder: Path, packages: Sequence[str], without: str = "") -> tuple[Path, str]:
    """The Python of an environment that has `packages`, and the version of the first."""
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        print(f"Installing {packages[0]} in {folder}; this can take 15 minutes", file=sys.stderr)
        _run(sys.executable, "-m", "venv", folder)
        _run(python, "-m", "pip", "install", "--quiet", *packages)
        if without:
            _run(python, "-m", "pip", "uninstall", "--quiet", "--yes", without)
        ready.touch()
    ask = f"import importlib.metadata as m; print(m.version({packages[0]!r}))"
    return python, subprocess.check_output([python, "-c", ask], text=True).strip()


def _converted(home: Path, model: Model, kind: str, convert: Callable[[Path], None]) -> Path:
    """It gets its name only when it is whole, so an interrupted conversion is never used."""
    target = home / "models" / f"{Path(model.name).name}-{kind}"
    if not target.exists():
        print(f"Converting {model.name} to {kind}", file=sys.stderr)
        scratch = target.with_name(f"{target.name}.partial")
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            convert(scratch / kind)
            (scratch / kind).rename(target)
        finally:
            shutil.rmtree(scratch)
    return target


def _run(*command: str | Path) -> None:
    subprocess.run(
        command, check=True, cwd=CHECKOUT, env=os.environ | NO_TELEMETRY, stdout=sys.stderr
    )
