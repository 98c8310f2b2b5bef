"""`paceline calibrate`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import option, with_settings
from paceline.engine import DEFAULT_MODEL
from paceline.settings import MODEL_VARIABLE, Settings

if TYPE_CHECKING:
    from paceline.telemetry.profile import Profile

_NOISY_ERROR = 0.1

_MEANINGS = {
    "step": "every step",
    "prefill_step": "a step with any prompt work",
    "prompt_token": "each prompt token",
    "decode_token": "each stream's next token",
    "context_token": "each cached token that is read",
    "attention_pair": "each new token times each that it attends to",
    "weight_read": "the least that a step's tokens cost together",
    "state": "each recurrent state that is written",
    "draft_token": "what each draft token adds to that least",
}


@with_settings("device", "threads", "quantization", "kv_cache_tokens", "max_model_len")
def calibrate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="[MODEL]",
            help="A Hugging Face id, a folder or a GGUF file.",
            envvar=MODEL_VARIABLE,
        ),
    ] = DEFAULT_MODEL,
    output: Annotated[
        Path | None, option("PROFILE", "Also write the profile here.", "--output", "-o")
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Measure what a step costs on this machine, for `serve` and `simulate` to use."""
    from rich.console import Console
    from rich.progress import Progress

    from paceline.capacity.calibration import steps as calibration
    from paceline.capacity.calibration.rehearsal import REHEARSAL_SECONDS, Rehearsal, as_served
    from paceline.capacity.reports.output import check_output
    from paceline.engine import sizing
    from paceline.engine.starting_cost import profile_key
    from paceline.models import load_model
    from paceline.telemetry.profile import saved_path

    if output:
        check_output(output)
    loaded = load_model(model, sizing.size_check(settings))
    config, runner = sizing.open_fitted(loaded, settings)
    console = Console(stderr=True)
    # Drawn only between steps, so that it takes no CPU from them.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Timing steps alone", total=1)
        with contextlib.closing(runner):
            alone = calibration.calibrate(
                loaded, config, runner, lambda done: bar.update(task, completed=done, refresh=True)
            )
        doing = f"Serving made-up requests for {REHEARSAL_SECONDS:.0f} s"
        bar.update(task, description=doing, refresh=True)
        with Rehearsal(loaded, settings, alone.cost) as rehearsal:
            served = rehearsal.run()
    profile, saved = as_served(alone, served), saved_path(profile_key(loaded, config, runner))
    slowdown = sum(s for _, s in served.steps) / sum(alone.cost.seconds(w) for w, _ in served.steps)
    _describe(profile)
    print(
        f"Then {len(served.steps):,} steps that served requests took {slowdown:.2f} times as long, "
        f"which the terms include.\nThe machine's speed varied by {profile.speed_spread:.0%}, and "
        f"HTTP and tokenising took {1000 * profile.request_seconds:.1f} ms a request."
    )
    if output:
        profile.save(output)
        print(f"Wrote {output}, for --cost.")
    profile.save(saved)
    print(f"Saved as this machine's profile, which serve and simulate now start from: {saved}")


def _describe(profile: "Profile") -> None:
    on, error = profile.measured_on, profile.held_out_error
    how = f"{on['quantization']}, {on['instruction_set']}, threads: {on['threads']}"
    if on["device"] == "cuda":
        how = f"bfloat16, {on['instruction_set']}"
    print(f"Step cost of {on['model']} ({how}), fitted to {on['steps']} steps:")
    for name, seconds in profile.cost.terms().items():
        print(f"  {name:<15}{1000 * seconds:>11.6f} ms  {_MEANINGS[name]}")
    print(
        f"Error on {error['steps']} steps that it was not fitted to: "
        f"median {error['p50']:.1%}, p90 {error['p90']:.1%}."
    )
    if error["p50"] > _NOISY_ERROR:
        print("That is high. If other programs were busy, calibrate again without them.")
