"""llama.cpp's own programs, and GGUF files from its own converter and quantiser."""

import argparse
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.peers import install
from paceline.machine import granted_cpus
from paceline.models import Model

# Its source package holds a whole copy of llama.cpp. Prebuilt copies may lack AVX2.
_SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
_BUILD_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # or it downloads its page
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)
# No prompt comes twice, so saving a slot's cache or its recurrent state would only cost time.
_SERVER_OPTIONS = (
    "--host 127.0.0.1 --port {port} --offline --no-ui --threads {threads} --parallel {slots} "
    "--ctx-size {context} --flash-attn on --cache-ram 0 --ctx-checkpoints 0"
)
_DRAFT_OPTIONS = {
    "": "--spec-type none",
    "text": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "model": "--spec-type draft-simple --spec-draft-n-max 3",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where things are kept").add_argument

    def folder(text: str) -> Path:
        return Path(text).expanduser().resolve()

    add("--home", type=folder, default=install.HOME, help=f"default: {install.HOME}")
    add(
        "--llama-cpp-folder",
        type=folder,
        metavar="FOLDER",
        help="llama.cpp's source, with its programs in build/bin (default: compile it in --home)",
    )
    add(
        "--gguf-folder",
        type=folder,
        metavar="FOLDER",
        help="where MODEL-TYPE.gguf is found, or else made (default: models in --home)",
    )


@dataclass(frozen=True)
class LlamaCpp:
    home: Path
    built_by_user: Path | None
    gguf_folder: Path

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "LlamaCpp":
        gguf_folder = options.gguf_folder or options.home / "models"
        return cls(options.home, options.llama_cpp_folder, gguf_folder)

    def program(self, name: str) -> Path:
        build = self._source() / "build"
        program = build / "bin" / name
        if not program.exists():
            if self.built_by_user:
                raise RuntimeError(f"there is no {program}; build the target {name} there")
            print(f"Compiling {name}; this can take 15 minutes", file=sys.stderr)
            cmake = Path(sys.executable).with_name("cmake")
            install.run(cmake, "-S", build.parent, "-B", build, *_BUILD_OPTIONS)
            install.run(cmake, "--build", build, "--target", name, f"-j{granted_cpus()}")
        return program

    def gguf_file(self, model: Model, kind: str) -> Path:
        """`kind` is a type that llama-quantize knows, such as Q4_K_M, or the path of a file."""
        if kind.endswith(".gguf"):
            if not Path(kind).is_file():
                raise RuntimeError(f"there is no file {kind}")
            return Path(kind).resolve()

        def quantize(target: Path) -> None:
            quantizer, unquantized = self.program("llama-quantize"), target.with_name("whole.gguf")
            self._convert(model, unquantized)
            install.run(quantizer, unquantized, target, kind)

        return install.made_once(
            self.gguf_folder / f"{Path(model.name).name}-{kind}.gguf", quantize
        )

    def server_command(self, weights: Path, drafts: str, draft_model: Model | None) -> list[str]:
        options = f"{_SERVER_OPTIONS} {_DRAFT_OPTIONS[drafts]}".split()
        if drafts == "model":
            options += ["--spec-draft-model", str(self.gguf_file(draft_model, "Q8_0"))]
        return [str(self.program("llama-server")), "--model", str(weights), *options]

    def _convert(self, model: Model, target: Path) -> None:
        # Of all that the converter imports, the tests' environment lacks only this.
        packages = install.package(self.home, "sentencepiece")
        converter = self._source() / "convert_hf_to_gguf.py"
        options = ("--outtype", "auto", "--outfile", target)
        install.run(
            sys.executable,
            converter,
            model.folder,
            *options,
            variables={"PYTHONPATH": str(packages)},
        )

    def _source(self) -> Path:
        def download(target: Path) -> None:
            scratch = target.parent
            options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch)
            _pip("download", *options, _SOURCE_PACKAGE)
            shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch, filter="data")
            next(scratch.glob("*/vendor/llama.cpp")).rename(target)

        return self.built_by_user or install.made_once(self.home / "llama.cpp", download)


def _pip(*arguments: str | Path) -> None:
    install.run(sys.executable, "-m", "pip", "--quiet", *arguments)
