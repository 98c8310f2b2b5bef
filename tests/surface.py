"""Reads the public surface off the product: a line for each thing that the user docs show.

`python -m tests.surface` adds what is new to `surface.txt`. It never removes a line.
"""

import contextlib
import dataclasses
import inspect
import json
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from fastapi.routing import iter_route_contexts
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter
from typer.testing import CliRunner

import paceline
from paceline.cli.main import app
from paceline.scheduling import StepCost
from paceline.settings import OPTIONS
from paceline.telemetry.profile import LIMITS, Profile

PINNED = Path(__file__).with_name("surface.txt")

_ROOT = Path(__file__).parents[1]
_MANUAL = [_ROOT / "README.md", *(p for p in _ROOT.glob("docs/*.md") if p.stem != "architecture")]
# These kinds have names like `top` and `rate`, which other pages use for other things.
_PAGES_OF_A_KIND = {
    "python": ("python", "simulate", "api"),
    "run": ("simulate", "capacity", "settings"),
}
_CALLED_BY_SYNTAX = {("LLM", "__init__"), ("LLM", "__enter__")}


def pinned():
    return set(filter(None, PINNED.read_text().splitlines()))


def current(server, folder):
    """`server` is an `InProcess`, and `folder` takes some files."""
    return {
        *routes(server),
        *commands(),
        *settings(),
        *python_names(),
        *replies(server),
        *run_fields(server, folder),
        *profile_fields(folder),
    }


def is_shown(line):
    """Whether the user docs have the line's own name, in code font."""
    kind, *parts = re.sub(r"\(.*| = .*|, a kind of .*|\.__\w+.*", "", line).split()
    if kind == "route":
        names = re.findall(r"[\w-]+", parts[0])
    elif kind == "request":  # what lies inside a key is as the API's owner specifies it
        names = re.findall(r"\w+", parts[-1].removeprefix("parameters."))[:1]
    elif "argument" in parts or (kind == "metric" and "label" not in parts):
        names = [parts[0].rpartition(":")[2]]
    else:
        names = [parts[-1].rpartition(".")[2]]
    return _code_words(_PAGES_OF_A_KIND.get(kind)).issuperset(names)


@cache
def _code_words(pages):
    """A flag also stands for its keyword and its variable, for which the docs give a rule."""
    text = "\n".join(path.read_text() for path in _MANUAL if not pages or path.stem in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = set(re.findall(r"[\w-]+", code))
    flags = [word[2:].replace("-", "_") for word in words if word.startswith("--")]
    keywords = {flag.removeprefix("no_") for flag in flags}
    return words | keywords | {f"PACELINE_{flag.upper()}" for flag in flags}


def routes(server):
    for route in iter_route_contexts(server._server.app.routes):
        if not re.match("/(ui|docs)/", route.path):  # the pages' own
            path = re.sub(r"\{.*?\}", "{}", route.path)
            yield from (f"route {path} {method}" for method in route.methods)
    document = server.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for operation in methods.values():
            queries = (each for each in operation.get("parameters", []) if each["in"] == "query")
            yield from (f"request {path} ?{query['name']}" for query in queries)
            for body in operation.get("requestBody", {}).get("content", {}).values():
                keys = key_paths(body["schema"], document["components"]["schemas"])
                yield from (f"request {path} {key}" for key in keys)


def commands():
    root = typer.main.get_command(app)
    models = {f"models {name}": it for name, it in root.commands["models"].commands.items()}
    for name, command in {"paceline": root, **root.commands, **models}.items():
        yield f"command {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"command {name} argument {place + 1}" for place in range(len(arguments)))
        for option in command.params:
            if option not in arguments:
                flag, *aliases = option.opts + option.secondary_opts
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag}, also {alias}" for alias in aliases)


def settings():
    for option in OPTIONS.values():
        yield f"keyword {option.name}"
        yield f"variable {option.variable}"
    for source in Path(paceline.__file__).parent.rglob("*.py"):
        names = re.findall(r'"(PACELINE_[A-Z_]+)"', source.read_text())
        yield from (f"variable {name}" for name in names)


def python_names():
    for name in paceline.__all__:
        value = getattr(paceline, name)
        if not inspect.isclass(value):
            yield f"python {name}{signature(value)}"
            continue
        bases = ", ".join(base.__name__ for base in value.__bases__ if base is not object)
        yield f"python {name}, a kind of {bases}" if bases else f"python {name}"
        members = vars(value)
        if dataclasses.is_dataclass(value):
            fields = {field.name: field.default for field in dataclasses.fields(value)}
            for field, default in fields.items():
                suffix = "" if default is dataclasses.MISSING else f" = {default!r}"
                yield f"python {name}.{field}{suffix}"
            members = members.keys() - fields.keys() - {"__init__"}
        for member in members:
            if (name, member) in _CALLED_BY_SYNTAX or not member.startswith("_"):
                found = getattr(value, member)
                yield f"python {name}.{member}{signature(found) if callable(found) else ''}"


def signature(function):
    """Without annotations, which can change and break no caller."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare))


def replies(server):
    reply = server.complete("hi", max_tokens=2)
    yield from (f"timing {field}" for field in reply.json()["timing"])
    parts = re.findall(r"(\w+);dur", reply.headers["server-timing"])
    yield from (f"timing header {part}" for part in parts)
    text = server.http.get("/metrics").text
    kinds = dict(re.findall(r"# TYPE (\S+) (\w+)", text))
    for family in text_string_to_metric_families(text):
        name = family.name if family.name in kinds else f"{family.name}_total"
        labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
        if not name.startswith("process_"):  # prometheus_client's, and only on Linux
            yield f"metric {name} {kinds[name]}"
            yield from (f"metric {name} label {label}" for label in labels)


def run_fields(server, folder):
    schema = TypeAdapter(paceline.Run).json_schema()
    yield from (f"run {key}" for key in key_paths(schema, schema["$defs"]))
    # The schema leaves a few objects open, so each writer shows what it puts there.
    documents = [server.http.get("/run").json()]
    load = "--clients 1 --requests 1 --prompt-tokens 8 --output-tokens 2"
    for command in ("simulate --cost step=1", f"bench {server.url}"):
        path = folder / "run.json"
        outcome = CliRunner().invoke(app, [*command.split(), *load.split(), "-o", str(path)])
        assert outcome.exit_code == 0, outcome.exception
        documents.append(json.loads(path.read_text()))
    for document in documents:
        yield from (f"run {key}" for key in document)
        for section in ("settings", "simulation", "measurement"):
            yield from (f"run {section}.{key}" for key in document.get(section, ()))


def profile_fields(folder):
    Profile(StepCost(step=1)).save(folder / "profile.json")
    yield from (f"profile {key}" for key in json.loads((folder / "profile.json").read_text()))
    yield from (f"profile cost.{term}" for term in StepCost(step=1).terms())
    yield from (f"profile limits.{name}" for name in LIMITS)


def key_paths(schema, definitions, prefix=""):
    """The dotted path of every key that a JSON Schema names."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for key, inner in schema.get("properties", {}).items():
        yield prefix + key
        yield from key_paths(inner, definitions, f"{prefix}{key}.")
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items") or {}):
        if inner:
            yield from key_paths(inner, definitions, prefix)
    if isinstance(inner := schema.get("additionalProperties"), dict):
        yield from key_paths(inner, definitions, f"{prefix}*.")


def main():
    from tests.conftest import SMOL
    from tests.serving import InProcess

    with (
        TemporaryDirectory() as folder,
        contextlib.closing(InProcess(SMOL, data_dir=folder, device="cpu")) as server,
    ):
        found, before = current(server, Path(folder)), pinned()
    new = set(filter(is_shown, found - before))
    for line in sorted(new):
        print(f"added: {line}")
    for line in sorted(before - found):
        print(f"GONE from the product: {line}")
    PINNED.write_text("".join(f"{line}\n" for line in sorted(before | new)))


if __name__ == "__main__":
    main()
