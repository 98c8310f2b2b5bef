"""Gives a command the options of `Settings`, so that no command spells one out."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from paceline.settings import OPTIONS, Option, Settings, warn_of_unknown_variables

Command = Callable[..., None]
Value = str | None
Values = list[str] | None


def option(metavar: str | None, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Replace a command's `settings` parameter with the named options, or with all of them.

    The command receives one `Settings`, not yet resolved, with PACELINE_* variables applied.
    A command whose parameter is called `typed` lets each option take several values, and receives
    them unparsed. One whose parameter is called `flags` receives just what was typed, unparsed.
    """
    settings = [OPTIONS[name] for name in names or OPTIONS]

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        name = next(name for name in ("typed", "flags", "settings") if name in own)

        def gather(typed: dict[str, Any]) -> object:
            given = {each.name: _value(each, typed[each.name]) for each in settings}
            if name != "flags":  # a server warns in its own log
                warn_of_unknown_variables()
            return Settings.from_env(**given) if name == "settings" else given

        parameters = [_parameter(each, several=name == "typed") for each in settings]
        return grouped(command, name, parameters, gather)

    return decorate


def grouped(
    command: Command,
    name: str,
    options: Sequence[inspect.Parameter],
    gather: Callable[[dict[str, Any]], object],
) -> Command:
    """Put `options` in the place of one parameter, which receives what `gather` makes of them."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        typed = {each.name: arguments.pop(each.name) for each in options}
        command(**arguments, **{name: gather(typed)})

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [new for old in own for new in (options if old.name == name else [old])]
    # Typer builds the command line from these two attributes.
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run


def _parameter(setting: Option, several: bool) -> inspect.Parameter:
    """Values stay text here: `Settings` parses them, so every way in gives the same errors."""
    text = Values if several or setting.repeatable else Value
    declaration = option(setting.metavar, setting.help, setting.flag, *setting.aliases)
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if setting.metavar else False,
        annotation=Annotated[text if setting.metavar else bool, declaration],
    )


def _value(setting: Option, typed: Any) -> Any:
    if setting.metavar:
        return typed
    return False if typed else None
