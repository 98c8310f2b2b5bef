"""Who takes part in the speed benchmark, from its options."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from benchmarks.harness import server
from benchmarks.speed.engines import Contender
from benchmarks.speed.peers import llama_cpp, openvino
from paceline.config import Quantization
from paceline.models import Model, load_model


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "engines",
        "WEIGHTS is one of Paceline's quantizations, a GGUF type such as Q4_K_M, or a .gguf file. "
        "Speculation is off, unless +text (drafts from the request's text) or +model follows.",
    ).add_argument
    kinds = {"metavar": "WEIGHTS", "type": _weights_and_drafts}
    add("--paceline", **kinds, nargs="+", default=[("int8", "")], help="default: int8")
    both = [("Q8_0", ""), ("Q4_K_M", "")]
    add("--llama-cpp", **kinds, nargs="*", default=both, help="default: Q8_0 Q4_K_M")
    add("--draft-model", metavar="MODEL", help="the drafter for +model")
    add("--openvino", action="store_true", help="add OpenVINO GenAI, with int8 weights")
    add(
        "--peer",
        type=_peer,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="add any server of OpenAI's completions. COMMAND has {port}, and may have {threads}, "
        "{slots} and {context} (tokens, for all slots). End NAME with its WEIGHTS",
    )


def from_options(options: argparse.Namespace, model: Model) -> Iterator[Contender]:
    """Whatever has to be installed, converted or packed is done here, before any timing."""
    programs = llama_cpp.LlamaCpp.from_options(options)
    uses_drafter = any(drafts == "model" for _, drafts in options.paceline + options.llama_cpp)
    if uses_drafter and not options.draft_model:
        raise RuntimeError("+model needs --draft-model")
    drafter = load_model(options.draft_model) if uses_drafter else None

    for weights, drafts in options.paceline:
        if weights in get_args(Quantization):
            arguments = [model.name, "--quantization", weights]
        else:
            arguments = [str(programs.gguf_file(model, weights))]
        speculation = {"": ["--no-speculation"], "model": ["--draft-model", options.draft_model]}
        arguments += speculation.get(drafts, [])
        with server.serve(*arguments):
            pass  # the first launch packs the weights and keeps them, as a peer's conversion does
        command = [*server.SERVE, *arguments, "--port", "{port}"]
        yield Contender.from_command(_name("Paceline", weights, drafts), command, ours=True)
    for weights, drafts in options.llama_cpp:
        command = programs.server_command(programs.gguf_file(model, weights), drafts, drafter)
        yield Contender.from_command(_name("llama.cpp", weights, drafts), command)
    if options.openvino:
        yield openvino.contender(model, options.home)
    yield from options.peer


def _name(engine: str, weights: str, drafts: str) -> str:
    return f"{engine} {Path(weights).name}" + (f"+{drafts}" if drafts else "")


def _weights_and_drafts(text: str) -> tuple[str, str]:
    weights, _, drafts = text.partition("+")
    if drafts not in ("", "text", "model"):
        raise argparse.ArgumentTypeError(f"only +text or +model can follow {weights}")
    return weights, drafts


def _peer(text: str) -> Contender:
    name, _, command = text.partition("=")
    if not name or "{port}" not in command:
        raise argparse.ArgumentTypeError("it must be NAME=COMMAND, with {port} in the command")
    return Contender.from_command(name, shlex.split(command))
