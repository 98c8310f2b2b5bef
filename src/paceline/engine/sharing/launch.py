"""Builds the engines of a server, and says what was chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from paceline.config import EngineConfig
from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.launch import launch, load_with_draft, open_draft_model, summary
from paceline.engine.sharing.budget import Budget, Wanted, divide
from paceline.engine.sharing.loops import Member, Opened, SharedLoops
from paceline.engine.sizing import size_text
from paceline.engine.starting_cost import starting_cost
from paceline.errors import PacelineError
from paceline.machine import trim_heaps
from paceline.models import Model
from paceline.runners import ThreadPool, open_cpu_runner
from paceline.scheduling import StepCost
from paceline.settings import ServedModel

_Found = tuple[Model, Model | None]  # and its draft model


def launch_all(served: Sequence[ServedModel]) -> tuple[Engines, list[str]]:
    """The engines, and the start-up lines. Every model is downloaded, packed and run once, so that
    a later load finds all that it needs on the disk."""
    if len(served) == 1:
        engine = launch(*served[0])
        return Engines(engine), summary(engine)
    found, budget = find_all(served)
    shared, pool = SharedLoops(), ThreadPool(budget.configs[0].threads)
    staying, engines = _loaded_at_first(budget), dict[int, Engine]()
    # Those that do not stay come first, while the others have yet to take the memory.
    for index in sorted(range(len(served)), key=lambda index: index in staying):
        (model, draft), config, given = found[index], budget.configs[index], served[index]
        opener = _Opener(model, draft, config, pool)
        runner, draft_model = opener.open()
        cost = starting_cost(model, config, runner)
        member = Member(shared, given.name, budget.sizes[index], opener.open, index in staying)
        engines[index] = Engine(model, given.settings, config, cost, runner, draft_model, member)
        trim_heaps()
    shared.start(budget.models_bytes)
    in_order = Engines(*(engine for _, engine in sorted(engines.items())))
    return in_order, _summary(in_order, budget)


def find_all(served: Sequence[ServedModel]) -> tuple[list[_Found], Budget]:
    """Download and check several models, and divide the memory among them."""
    if served[0].settings.device == "cuda":
        raise PacelineError("several models run only on the CPU; give each GPU model a server")
    found, wanted = [], []
    for given in served:
        settings = replace(given.settings, device="cpu")
        model, draft = load_with_draft(given.model, replace(settings, max_model_len=None))
        if settings.max_model_len:  # one figure is given for all, and some take less
            context = min(settings.max_model_len, model.description.context_tokens)
            settings = replace(settings, max_model_len=context)
        found.append((model, draft))
        drafts = draft.description if draft else None
        wanted.append(Wanted(given.name, settings, model.description, drafts))
    return found, divide(wanted)


@dataclass(slots=True)
class _Opener:
    """After the launch it runs no step, since the threads are then the other models'."""

    model: Model
    draft: Model | None
    config: EngineConfig
    pool: ThreadPool
    draft_cost: StepCost | None = None

    def open(self) -> Opened:
        runner = open_cpu_runner(self.model, self.config, self.pool)
        if not self.draft:
            return runner, None
        drafter = open_draft_model(self.draft, self.model, self.config, runner, self.draft_cost)
        self.draft_cost = drafter.cost
        return runner, drafter


def _loaded_at_first(budget: Budget) -> set[int]:
    staying, free_bytes = set(), budget.models_bytes
    for index, size_bytes in enumerate(budget.sizes):
        if size_bytes <= free_bytes:
            staying.add(index)
            free_bytes -= size_bytes
    return staying


def _summary(engines: Engines, budget: Budget) -> list[str]:
    lines = []
    for engine in engines:
        first, *rest = summary(engine)
        named = [f"Requests call it {engine.name}."] * (engine.name != engine.model.name)
        lines += [first, *(f"  {line}" for line in (*named, *rest))]
    needed = budget.bound_bytes - budget.models_bytes + sum(budget.sizes)
    together = (
        f"The {len(engines)} models take turns on the same threads. With full caches they need "
        f"{size_text(needed)} of memory, and the bound is {size_text(budget.bound_bytes)}"
    )
    if budget.all_fit:
        return [*lines, f"{together}, so all stay loaded."]
    later = ", ".join(engine.name for engine in engines if not engine.is_loaded)
    return [*lines, f"{together}, so they are swapped. Loaded when first asked for: {later}."]
