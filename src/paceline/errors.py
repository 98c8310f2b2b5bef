"""The errors that a user can act on. Anything else that is raised is a bug."""


class PacelineError(Exception):
    """A problem with a model, a setting, a file or a request. The message says what to do."""


class InvalidRequest(PacelineError, ValueError):
    """A request that cannot be served as it stands; `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Overloaded(PacelineError):
    """The queue is full. The same request may succeed later."""
