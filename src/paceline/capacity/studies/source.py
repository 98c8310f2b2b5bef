"""Where a study's requests come from: a file, a live server's past, or synthetic traffic."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from paceline.capacity.simulation.experiment import prepared
from paceline.capacity.studies.options import TrafficOptions
from paceline.capacity.workloads.prompt_files import read_prompts
from paceline.capacity.workloads.traffic import Traffic
from paceline.capacity.workloads.workload import Workload
from paceline.capacity.workloads.workload_files import read_file, workload_of_run
from paceline.errors import PacelineError
from paceline.settings import Settings
from paceline.telemetry.profile import Profile, choose_cost, profile_of_run
from paceline.telemetry.run import Run
from paceline.telemetry.words import flag

if TYPE_CHECKING:
    from paceline.capacity.loadgen.remote import Remote

SYNTHETIC = [member.name for member in fields(Traffic)]


@dataclass(frozen=True)
class WorkloadSource:
    file: Path | None = None  # that was read, and so must not be written over
    workload: Workload | None = None
    live: Run | None = None  # if the workload is a server's recent past, fetched or saved
    prompts: tuple[str, ...] = ()

    @classmethod
    def read(cls, options: TrafficOptions, also_for_files: Collection[str] = ()) -> Self:
        """Options of synthetic traffic are refused beside a file, except `also_for_files`."""
        name, prompts = options.workload, options.prompts
        values = {**options.typed, "prompts": prompts}
        given = [key for key in SYNTHETIC if values.get(key) and key not in also_for_files]
        if name and given:
            raise PacelineError(
                f"{flag(given[0])} describes synthetic traffic, and cannot go with a file; "
                "--time-scale and --length-scale change a file's load"
            )
        if prompts and "prompt_tokens" in given:
            raise PacelineError("give --prompts or --prompt-tokens, and not both")
        if not name:
            return cls(prompts, prompts=read_prompts(prompts) if prompts else ())
        file = None if "://" in name else Path(name)
        found = read_file(file) if file else server_at(name, options.api_key).recent_run()
        if isinstance(found, Workload):
            return cls(file, found)
        return cls(file, workload_of_run(found, name), found if found.source == "live" else None)

    def split(self, values: Mapping[str, Any]) -> tuple[Workload | Traffic, dict[str, Any]]:
        """The requests that `values` describe, and the values that are about something else."""
        traffic = {key: value for key, value in values.items() if key in SYNTHETIC}
        others = {key: value for key, value in values.items() if key not in SYNTHETIC}
        return self.workload or Traffic(**traffic, prompts=self.prompts), others

    def prepared(self, values: Mapping[str, Any]) -> Workload:
        requests, seed_and_scales = self.split(values)
        return prepared(requests, **seed_and_scales)

    def profile(self, cost: str | None, server: Run | None = None) -> Profile:
        """A simulation of a live server starts from that server's settings and step cost."""
        if not (live := server or self.live):
            return choose_cost(cost)
        theirs = profile_of_run(live, "the server, as it last measured it")
        if cost is None:
            return theirs
        chosen = choose_cost(cost)
        return replace(theirs, cost=chosen.cost, origin=chosen.origin)


def server_at(url: str, api_key: str | None) -> "Remote":
    from paceline.capacity.loadgen.remote import Remote  # aiohttp is slow to import

    return Remote.at(url, Settings.from_env(api_key=api_key).api_key)
