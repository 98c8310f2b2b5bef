"""`simulate`: one experiment for each combination of the options' values."""

import re
from collections.abc import Callable
from pathlib import Path

from paceline.capacity.simulation.experiment import Experiment
from paceline.capacity.studies.options import TrafficOptions, Typed, combinations
from paceline.capacity.studies.source import SYNTHETIC, WorkloadSource
from paceline.errors import PacelineError
from paceline.telemetry.run import Run
from paceline.telemetry.words import flag

_MAX_RUNS = 64


class Sweep:
    """Making one finds any mistake before time is spent on a run."""

    def __init__(
        self, traffic: TrafficOptions, conditions: Typed, settings: Typed, cost: str | None
    ) -> None:
        """`conditions` are the noise and the acceptance."""
        if not (traffic.workload or traffic.prompts or any(map(traffic.typed.get, SYNTHETIC))):
            raise PacelineError("give a workload file, or describe traffic, as in --rate 2")
        self.source = WorkloadSource.read(traffic)
        options = {**traffic.typed, **conditions}
        seed = options.pop("seed")  # it follows the noise in the files' names
        grid = combinations({**options, "seed": seed, **settings})
        if len(grid) > _MAX_RUNS:
            raise PacelineError(f"these values make {len(grid)} runs; compare at most {_MAX_RUNS}")
        self.varied = {  # each option that has several values, with its value in each run
            flag(name): [values[name] for values in grid]
            for name in grid[0]
            if len({values[name] for values in grid}) > 1
        }
        profile = self.source.profile(cost)
        self._experiments = [
            Experiment.of(requests, profile, **others)
            for requests, others in map(self.source.split, grid)
        ]

    def output_paths(self, output: Path) -> list[Path]:
        """A file for each run, named after its values of the options that vary."""
        by_run = zip(*self.varied.values(), strict=True)
        tails = [re.sub(r"[^\w.+]+", "-", "-".join(values)) for values in by_run]
        names = [f"{output.stem}-{tail}{output.suffix}" for tail in tails] or [output.name]
        return [output.parent / name for name in names]

    def run(
        self, keep_steps: bool, stage: Callable[[str, int], Callable[[int], object]]
    ) -> list[Run]:
        total = len(self._experiments)
        return [
            each.run_with_range(
                keep_steps, stage(f"Run {number} of {total}", len(each.workload.calls))
            )
            for number, each in enumerate(self._experiments, 1)
        ]
