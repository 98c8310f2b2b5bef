"""Gives a command the options of `Settings`, so that no command spells one out."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from paceline.settings import OPTIONS, Option, Settings

Command = Callable[..., None]
Typed = Mapping[str, Sequence[str] | bool | None]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Replace a command's `settings` parameter with the named options, or with all of them.

    The command receives one `Settings`, not yet resolved, with PACELINE_* variables applied.
    A command whose parameter is called `typed` lets each option take several values, and receives
    them unparsed, for `combinations`.
    """
    options = [OPTIONS[name] for name in names or OPTIONS]

    def decorate(command: Command) -> Command:
        several = "typed" in inspect.signature(command).parameters

        def gather(typed: dict[str, Any]) -> object:
            given = {option.name: _value(option, typed[option.name]) for option in options}
            return given if several else Settings.from_env(**given)

        parameters = [_parameter(option, several) for option in options]
        return grouped(command, "typed" if several else "settings", parameters, gather)

    return decorate


def grouped(
    command: Command,
    name: str,
    options: Sequence[inspect.Parameter],
    gather: Callable[[dict[str, Any]], object] = dict,
) -> Command:
    """Put `options` in the place of one parameter, which receives what `gather` makes of them."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        typed = {option.name: arguments.pop(option.name) for option in options}
        command(**arguments, **{name: gather(typed)})

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [new for old in own for new in (options if old.name == name else [old])]
    # Typer builds the command line from these two attributes.
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run


def _parameter(option: Option, several: bool) -> inspect.Parameter:
    """Values stay text here: `Settings` parses them, so every way in gives the same errors."""
    text = list[str] | None if several or option.repeatable else str | None
    declaration = typer.Option(
        option.flag, *option.aliases, metavar=option.metavar, help=option.help, show_default=False
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if option.metavar else False,
        annotation=Annotated[text if option.metavar else bool, declaration],
    )


def _value(option: Option, typed: Any) -> Any:
    if option.metavar:
        return typed
    return False if typed else None


def combinations(typed: Typed) -> list[dict[str, Any]]:
    """Every way to take one value of each option that was given, repeated or with commas."""
    choices = {
        name: dict.fromkeys(value.strip() for value in ",".join(values).split(","))
        if isinstance(values, Sequence)
        else [values]
        for name, values in typed.items()
        if values not in (None, [])
    }
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
