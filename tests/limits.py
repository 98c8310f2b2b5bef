"""Writes the code's limits into docs/limits.md: `python -m tests.limits`.

Each figure on the page is followed by the name of its constant, as `<!--MAX_TOOLS-->`. Where two
modules have the name, the end of a module's path goes before it: `<!--forms.MAX_TOOLS-->`.
"""

import ast
import re
from functools import cache
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "limits.md"
FIGURE = re.compile(r"(?:\d[\d,.]*(?: (?:[KMG]iB|bytes|s))?)?<!--(?P<name>[\w.]+)-->")


@cache
def constants():
    """The dotted path of every name that a module of the package assigns at its top level."""
    found = []
    for path in (ROOT / "src").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                found += [f"{module}.{n.id}" for n in names if isinstance(n.ctx, ast.Store)]
    return found


def full_path(name):
    paths = [path for path in constants() if path.endswith(f".{name}")]
    assert len(paths) == 1, f"{PAGE.name} names {name}, which must fit one constant: {paths}"
    return paths[0]


def figure(path):
    """A constant's value, in the unit that its name gives."""
    module, _, name = path.rpartition(".")
    value = getattr(import_module(module), name)
    if "_BYTES" in name:
        for unit, size in {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}.items():
            if value % size == 0:
                return f"{value // size:,} {unit}"
        return f"{value:,} bytes"
    return f"{value:,g} s" if name.endswith("_SECONDS") else f"{value:,}"


def generated(page):
    return FIGURE.sub(lambda m: f"{figure(full_path(m['name']))}<!--{m['name']}-->", page)


def missing_from(page):
    """The `MAX_*` constants that have no row."""
    limits = {path for path in constants() if ".MAX_" in path}
    return limits - {full_path(name) for name in FIGURE.findall(page)}


if __name__ == "__main__":
    PAGE.write_text(generated(PAGE.read_text()))
    for path in sorted(missing_from(PAGE.read_text())):
        print(f"{path} has no row in {PAGE.name}")
