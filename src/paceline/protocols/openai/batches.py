"""The objects of OpenAI's Files and Batch APIs. The job store keeps them as they are sent."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.constraints import at_most
from paceline.protocols.wire import StrictModel, read_object, refuse_unsupported

MAX_METADATA_KEYS = 16
MAX_METADATA_KEY_CHARACTERS = 64
MAX_METADATA_VALUE_CHARACTERS = 512

BatchStatus = Literal["validating", "in_progress", "cancelling", "completed", "cancelled", "failed"]


class FileObject(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]


class FileDeleted(TypedDict):
    id: str
    object: Literal["file"]
    deleted: bool


class RequestCounts(TypedDict):
    total: int
    completed: int
    failed: int


class BatchUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class BatchError(TypedDict):
    code: str
    message: str


class BatchErrors(TypedDict):
    object: Literal["list"]
    data: list[BatchError]


class Batch(TypedDict):
    id: str
    object: Literal["batch"]
    endpoint: str
    model: str
    input_file_id: str
    completion_window: str
    status: BatchStatus
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    created_at: int
    in_progress_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    cancelled_at: int | None
    failed_at: int | None
    expires_at: None
    request_counts: RequestCounts
    usage: BatchUsage | None
    metadata: dict[str, str] | None


class _Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(_Page):
    data: list[FileObject]


class BatchList(_Page):
    data: list[Batch]


_MetadataKey = Annotated[str, StringConstraints(max_length=MAX_METADATA_KEY_CHARACTERS)]
_MetadataValue = Annotated[str, StringConstraints(max_length=MAX_METADATA_VALUE_CHARACTERS)]
Metadata = Annotated[
    dict[_MetadataKey, _MetadataValue],
    Field(max_length=MAX_METADATA_KEYS),
    at_most(MAX_METADATA_KEYS),
]


def versioned(url: str) -> str:
    """A route as we name it. Azure's batches leave out the `/v1`."""
    return "/v1/" + url.strip().strip("/").removeprefix("v1/")


class BatchRequest(StrictModel):
    """An uploaded file of requests to run."""

    model_config = ConfigDict(defer_build=True)

    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/systemone",
        "/v1/embeddings",
        "/v1/rerank",
    ]
    completion_window: Literal["24h"] = Field("24h", description="A batch never expires.")
    metadata: Metadata | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Read a request's JSON, or raise `InvalidRequest`."""
        given = read_object(body)
        refuse_unsupported(given, {"output_expires_after": ()})
        if isinstance(given.get("endpoint"), str):
            given["endpoint"] = versioned(given["endpoint"])
        return cls.validated(given)
