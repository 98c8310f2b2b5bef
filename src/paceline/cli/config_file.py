"""A server's models and their settings, from the command line, the environment and `--config`.

For each option a flag comes first, then a variable, then the model's table, then the file's top.
"""

import difflib
import os
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.settings import MODEL_VARIABLE, OPTIONS, SERVER_OPTIONS, ServedModel, Settings

MAX_CONFIG_BYTES = 2**20
MAX_MODELS = 64

_FOR_ONE_MODEL = ("served_model_name", "draft_model")
# By each spelling: the flag and its aliases, and for a switch also its name with no `no-`.
_KEYS = {
    spelling.removeprefix("--").replace("-", "_"): option
    for option in OPTIONS.values()
    for spelling in (option.name, option.flag, *option.aliases)
}


@dataclass(slots=True)
class _Table:
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


def served_models(
    named: Sequence[str], flags: Mapping[str, Any], config: Path | None = None
) -> list[ServedModel]:
    """`named` may be ids, folders, files, or tables of the file. They replace the file's list."""
    top, tables = _read(config) if config else (_Table(), {})
    from_variable = filter(None, map(str.strip, os.environ.get(MODEL_VARIABLE, "").split(",")))
    names = [*named] or [*from_variable] or [*tables] or [top.model or DEFAULT_MODEL]
    if len(names) > MAX_MODELS:
        raise PacelineError(f"a server takes at most {MAX_MODELS} models; got {len(names)}")
    given = Settings.given_or_from_env(flags)
    for name in _FOR_ONE_MODEL:
        if len(names) > 1 and name in top.options | given:
            raise PacelineError(
                f"{OPTIONS[name].flag} is for one model, and there are {len(names)}; "
                "put it in that model's table of a --config file"
            )
    served = []
    for name in names:
        table = tables.get(name) or _Table(name)
        settings = Settings(**top.options | table.options | given).for_server()
        served.append(ServedModel(table.model or name, settings))
    for name, count in Counter(each.name for each in served).items():
        if count > 1:
            raise PacelineError(f"{count} models are called {name}; give each a name of its own")
    return served


def _read(path: Path) -> tuple[_Table, dict[str, _Table]]:
    from paceline.textfiles import read_text

    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise PacelineError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes")
    text = read_text(path)
    try:
        document = tomllib.loads(text, parse_float=str)  # so 1.10 stays as typed
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # An editor shows these as it shows the plain ones, and they come with text from a web page.
        pasted = "; it has a no-break space or a curly quote" * bool(
            {*text} & {*"\xa0\u201c\u201d"}
        )
        raise PacelineError(f"{path} is not valid TOML: {error}{pasted}") from None
    models = document.pop("models", {})
    if not (isinstance(models, dict) and all(isinstance(it, dict) for it in models.values())):
        raise PacelineError(f"{path}: models must be a table for each, such as [models.chat]")
    top, tables = _table(document, path, None), dict[str, _Table]()
    if top.model and models:
        raise PacelineError(f"{path} has both model and [models]; give each model a table")
    for name, given in models.items():
        table = tables[name] = _table(given, path, name)
        table.model = table.model or _beside(path, name)
        if table.model != name:
            table.options.setdefault("served_model_name", name)
    return top, tables


def _table(given: dict[str, Any], path: Path, name: str | None) -> _Table:
    from paceline.constraints import checked
    from paceline.setting_types import Text

    table, place = _Table(), f"{path}:" if name is None else f"{path}, [models.{name}]:"
    for key, value in given.items():
        spelling, called = key.lower().replace("-", "_"), f"{place} {key}"
        if spelling in ("model", "model_id"):
            table.model = _beside(path, checked(called, Text, value))
            continue
        if not (option := _KEYS.get(spelling)):
            raise PacelineError(f"{place} there is no option {key!r:.80}{_hint(key, value, name)}")
        if name is not None and option.name in SERVER_OPTIONS:
            raise PacelineError(f"{called} is for the whole server; put it above the first table")
        if option.name in table.options:
            raise PacelineError(f"{called} repeats {option.flag} under another name")
        # As text, so that `gap = 100` is asked for its unit just as `--gap 100` is.
        is_number = isinstance(value, int) and not isinstance(value, bool)
        value = option.parse(str(value) if is_number else value, called)
        if spelling.startswith("no_"):
            value = not value
        elif option.name == "data_dir":
            value = os.fspath(path.parent / os.path.expanduser(value))
        elif option.name == "draft_model":
            value = _beside(path, value)
        table.options[option.name] = value
    return table


def _hint(key: str, value: object, table: str | None) -> str:
    if isinstance(value, dict):
        if table is None:
            return "; a model's table is written [models.NAME]"
        return f'; a name with a dot needs quotes, as in [models."{table}.{key}"]'
    known = [spelling.replace("_", "-") for spelling in (*_KEYS, "model")]
    close = difflib.get_close_matches(key, known, n=1)
    return f"; did you mean {close[0]}?" if close else "; see paceline serve --help"


def _beside(path: Path, model: str) -> str:
    """A relative path starts at the file, since a service's working folder is nobody's choice."""
    there = path.parent / os.path.expanduser(model)
    return os.fspath(there) if os.path.exists(there) else model
