"""The engines of one server, and which of them a request gets."""

from collections.abc import Iterator

from paceline.engine.engine import Engine
from paceline.errors import InvalidRequest, UnknownModel
from paceline.models import Task

_ABILITIES = {"generate": "generates text", "embed": "embeds texts", "rerank": "reranks texts"}


class Engines:
    """In the order in which their models were given. They share one thread, and end together."""

    def __init__(self, *engines: Engine) -> None:
        self._engines = engines
        self._by_name = {engine.name: engine for engine in engines}
        self.names = list(self._by_name)
        self.settings = engines[0].settings  # those of the server as a whole are the same in all
        self.failure = engines[0].failure
        self.stall, self.refuse_more = engines[0].stall, engines[0].refuse_more

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._engines)

    def __len__(self) -> int:
        return len(self._engines)

    def __getitem__(self, index: int) -> Engine:
        return self._engines[index]

    @property
    def open_requests(self) -> int:
        return sum(engine.open_requests for engine in self)

    @property
    def usual(self) -> Engine:
        """For a route that describes one model: the first that generates, or else the first."""
        return next((engine for engine in self if engine.model.task == "generate"), self[0])

    def choose(self, name: str | None, task: Task | None = "generate") -> Engine:
        """The model of that name, or with none the first that can do the task.

        A lone model answers to any name, unless it has been given one.
        """
        engine = self._named(name) if name else self._first_for(task)
        if task:
            engine.model.require(task)
        return engine

    def find(self, name: str) -> Engine | None:
        """Ollama's clients add a tag to a name that has none."""
        return self._by_name.get(name) or self._by_name.get(name.removesuffix(":latest"))

    def trouble(self) -> str | None:
        """Why requests are better sent elsewhere, or None if all is well."""
        return next(filter(None, (engine.trouble() for engine in self)), None)

    def close(self) -> None:
        for engine in self:
            engine.close()

    def _named(self, name: str) -> Engine:
        if len(self) == 1 and not self.settings.served_model_name:
            return self[0]
        if engine := self.find(name):
            return engine
        if len(self) == 1:
            raise UnknownModel(f"this server has only the model {self[0].name!r}", "model")
        raise UnknownModel(f"this server has no such model; it has {self._names()}", "model")

    def _first_for(self, task: Task | None) -> Engine:
        if task is None or len(self) == 1:
            return self.usual
        for engine in self:
            if engine.model.task == task:
                return engine
        raise InvalidRequest(
            f"no model here {_ABILITIES[task]}; there are {self._names()}", "model"
        )

    def _names(self) -> str:
        return ", ".join(map(repr, self.names))
