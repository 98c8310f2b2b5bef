"""The bodies of requests for vectors and for a ranking."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SkipValidation

from paceline.errors import InvalidRequest
from paceline.protocols.embeddings.shapes import DocumentText
from paceline.protocols.scoped import ScopedRequest
from paceline.protocols.wire import refuse_unsupported

EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
RERANK_V2 = "/v2/rerank"  # where Cohere's newer client asks

# Other servers' keys, without which the result would not be the one that was asked for.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (True,),
    "embedding_type": ("float",),
    "late_chunking": (False,),
    "max_chunks_per_doc": (1,),
    "rank_fields": ([], ["text"]),
    "return_embeddings": (False,),
    **dict.fromkeys(("instruction", "relevant_spans", "task", "truncate_prompt_tokens"), ()),
}

InputType = Literal["query", "search_query", "document", "search_document", "passage"]


class _TextsRequest(ScopedRequest):
    truncate: bool = Field(False, description="Cut a text that is too long, and do not refuse it.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        refuse_unsupported(given, _UNSUPPORTED)
        return cls.validated(given, also_known=(*_UNSUPPORTED, "priority"))


class EmbeddingRequest(_TextsRequest):
    """Texts to turn into vectors."""

    input: Annotated[
        SkipValidation[str | list[str] | list[int] | list[list[int]]],
        Field(examples=["Hello"], description="A text or its token ids, or a list of those."),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep this many, and normalise again.")
    prompt_name: str | None = Field(None, description="Which of the model's prompts comes first.")
    input_type: InputType | None = Field(None, description="As `prompt_name`, in others' words.")

    @property
    def chosen_prompt(self) -> str | None:
        if self.input_type is None:
            return self.prompt_name
        if self.prompt_name is not None:
            raise InvalidRequest("give prompt_name or input_type, and not both", "input_type")
        return "query" if self.input_type.endswith("query") else "document"


class RerankRequest(_TextsRequest):
    """Documents to put in order of how well they answer a query."""

    query: str = Field(examples=["What is the capital of France?"])
    documents: Annotated[
        SkipValidation[list[str | DocumentText]], Field(examples=[["Paris is.", "Rome is not."]])
    ]
    top_n: int | None = Field(None, ge=1, description="Default: all.")
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cut each document to this.")

    def texts(self) -> list[Any]:
        """What is no text is passed on, for the engine to refuse by its place."""
        if not isinstance(self.documents, list):
            raise InvalidRequest("documents must be a list of texts", "documents")
        return [it.get("text", it) if isinstance(it, dict) else it for it in self.documents]


def is_one_input(given: object) -> bool:
    """Whether this is a text or its token ids, as opposed to a list of those."""
    if not isinstance(given, list):
        return True
    return bool(given) and isinstance(given[0], Integral)
