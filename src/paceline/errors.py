"""The errors that a user can act on. Anything else that is raised is a bug."""


class PacelineError(Exception):
    """A problem with a model, a setting, a file or a request. The message says what to do."""


class InvalidRequest(PacelineError, ValueError):
    """A request that cannot be served as it stands; `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextExceeded(InvalidRequest):
    """A prompt of at least `tokens` leaves no room for an answer in a context of `limit`."""

    def __init__(
        self, message: str, field: str | None = None, tokens: int = 0, limit: int = 0
    ) -> None:
        super().__init__(message, field)
        self.tokens = tokens
        self.limit = limit


class UnknownModel(InvalidRequest):
    """The request names a model that this server does not answer to."""


class Overloaded(PacelineError):
    """The queue is full. The same request may succeed later."""


class Aborted(PacelineError):
    """The request was withdrawn by whoever made it."""


class StepFailed(PacelineError):
    """A step that the request was part of raised an error."""


class Unavailable(PacelineError):
    """The engine is shutting down, or has stopped making progress."""


class LoadFailed(Unavailable):
    """One of several models could not be brought back into memory. The others carry on."""


class InUse(PacelineError):
    """Another process, or another thread, is writing the file."""


class DiskTrouble(PacelineError):
    """The disk is full, or cannot be written. A job can go on once that is put right."""
