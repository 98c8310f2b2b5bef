"""Divides machines among replicas. Plain data and arithmetic, with no Ray."""

import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.sharing.launch import launch_all
from paceline.engine.sizing import cache_tokens_for, fit, size_check
from paceline.errors import PacelineError
from paceline.machine import granted_cpus, granted_memory_bytes
from paceline.models import load_model
from paceline.records import BLOCK_TOKENS
from paceline.runners import cache_bytes_per_token, cache_layout, choose_device
from paceline.settings import ServedModel, Settings

SILENT_SECONDS = 10.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Share:
    """What each of some replicas gets. The driver makes it, and sends it to them."""

    replicas: int
    settings: Settings  # one replica's, with its device and threads chosen
    per_machine: int  # the most replicas that one machine may hold
    folder: str = field(default_factory=os.getcwd)  # where the user's relative paths start

    @property
    def cpus(self) -> int:
        return self.settings.threads or 1

    @property
    def gpus(self) -> int:
        return int(self.settings.device == "cuda")

    def launch(self, model: str) -> Engine:
        """Start a replica's engine, in that replica's process."""
        return self.launch_all([ServedModel(model, self.settings)])[0][0]

    def launch_all(self, served: Sequence[ServedModel]) -> tuple[Engines, list[str]]:
        """The same for one model or several, with the start-up lines."""
        with suppress(OSError):  # another machine need not have it
            os.chdir(self.folder)
        own: dict[str, Any] = {"device": self.settings.device, "threads": self.settings.threads}
        if len(served) > 1:
            own["max_memory"] = (
                self.settings.max_memory or granted_memory_bytes() // self.per_machine
            )
        elif not (self.gpus or self.settings.kv_cache_tokens):
            own["kv_cache_tokens"] = self._cache_tokens(served[0].model)
        return launch_all([ServedModel(model, replace(given, **own)) for model, given in served])

    def _cache_tokens(self, model: str) -> int | None:
        """Neighbours split one process's quarter of memory, but none loses context by that."""
        description = load_model(model).description
        alone = fit(self.settings, description)
        if not alone.kv_cache_tokens:  # an encoder has no cache
            return None
        token_bytes = cache_bytes_per_token(description, alone.quantization)
        tokens = granted_memory_bytes() // 4 // self.per_machine // token_bytes
        layout = cache_layout(description, alone.quantization)
        least = cache_tokens_for(alone, layout, alone.max_model_len) + BLOCK_TOKENS
        return min(alone.kv_cache_tokens, max(tokens, least))


def prepare_locally(model: str, settings: Settings) -> Settings:
    """Download and check the model once, in sight, and settle the device that can run it here."""
    if settings.draft_model:
        load_model(settings.draft_model)
    description = load_model(model, size_check(settings)).description
    return replace(settings, device=choose_device(settings, description))


def local_share(settings: Settings) -> Share:
    """More replicas than cores take turns on them; more than GPUs are refused."""
    replicas, device = settings.replicas or 1, choose_device(settings)
    if device == "cuda":
        import torch

        if replicas > (gpus := torch.cuda.device_count()):
            raise PacelineError(
                f"--replicas {replicas} needs a GPU for each, and this machine has {gpus}; "
                "lower it, or give --device cpu"
            )
    threads = settings.threads or max(granted_cpus() // replicas, 1)
    return Share(replicas, replace(settings, device=device, threads=threads), replicas)


def cluster_share(settings: Settings, nodes: Sequence[Mapping[str, float]]) -> Share:
    """The most threads with which all fit in what is free. Too little is no error: it may grow."""
    replicas, device = settings.replicas or 1, settings.device
    if device == "auto":
        has_gpus = any("GPU" in node for node in nodes)  # even if they are all in use
        device = (
            "cuda"
            if has_gpus and not settings.draft_model and settings.quantization in (None, "none")
            else "cpu"
        )

    def replicas_by_node(threads: int) -> list[int]:
        by_cores = [int(node.get("CPU", 0)) // threads for node in nodes]
        by_gpus = [int(node.get("GPU", 0)) for node in nodes]
        return list(map(min, by_cores, by_gpus)) if device == "cuda" else by_cores

    fitting = (
        count
        for count in range(max(replicas_by_node(1)), 0, -1)
        if sum(replicas_by_node(count)) >= replicas
    )
    threads = settings.threads or (1 if device == "cuda" else next(fitting, 1))
    if (placed := sum(replicas_by_node(threads))) < replicas:
        notice = "The cluster has room for %d of the %d replicas; the rest wait for more."
        _log.warning(notice, placed, replicas)
    per_machine = min(max(replicas_by_node(threads)) or replicas, replicas)
    return Share(replicas, replace(settings, device=device, threads=threads), per_machine)


class FirstReplicaWait:
    """Ray waits for cores in silence, and those that were free a moment ago may be taken."""

    def __init__(self, share: Share) -> None:
        self._due = time.monotonic() + SILENT_SECONDS if share.settings.ray_address else math.inf

    def warn_once_if_long(self) -> None:
        if time.monotonic() > self._due:
            self._due = math.inf
            _log.warning(
                "No replica is up after %g s. The model is still loading, or the cluster has no "
                "room; `ray status` shows what is in use.",
                SILENT_SECONDS,
            )
