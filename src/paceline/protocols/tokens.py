"""`/tokenize` in TGI's and vLLM's shapes, and vLLM's `/detokenize` and `/tokenizer_info`."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NotRequired

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.engine import Engine
from paceline.errors import InvalidRequest
from paceline.protocols.openai.endpoints import served_name
from paceline.protocols.openai.forms import ChatOptions
from paceline.protocols.wire import StrictModel, refuse_unsupported

# People count a text's tokens to learn whether it fits, so these are not the context's limits.
MAX_TEXT_BYTES = 500_000
MAX_TOKENS = 500_000

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"chat_template": ()}


class TokenizeRequest(ChatOptions):
    """One of `inputs`, which gets TGI's reply, and `prompt` or `messages`, which get vLLM's."""

    inputs: str | None = Field(None, examples=["Hello"])
    prompt: str | None = None
    messages: SkipValidation[list[dict[str, Any]] | None] = None
    model: str | None = None
    add_special_tokens: bool = Field(True, description="Begin `prompt` with the start token.")
    return_token_strs: bool = False


class DetokenizeRequest(StrictModel):
    tokens: list[int] = Field(max_length=MAX_TOKENS, fail_fast=True)
    model: str | None = None


class TokenSpan(TypedDict):
    id: int
    text: str
    start: int  # in bytes of UTF-8
    stop: int


class TokenCount(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: NotRequired[list[str]]


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    """With the rest of the named tokens, as in a `tokenizer_config.json`."""

    tokenizer_class: str
    model_max_length: int
    chat_template: str | None
    bos_token: NotRequired[str]
    eos_token: NotRequired[str]


def tokenizer_info(engine: Engine) -> dict[str, object]:
    template = engine.model.tokenizer.template
    info = TokenizerInfo(
        tokenizer_class="PreTrainedTokenizerFast",
        model_max_length=engine.max_model_len,
        chat_template=template.sources.get("default"),
    )
    return {**template.named_tokens, **info}


def token_spans(given: dict[str, Any], engine: Engine) -> Iterator[TokenSpan]:
    """TGI's reply. The tokens of a character that takes several each cover all of it."""
    text = _request(given, engine).inputs or ""
    offsets = [0, *accumulate(len(character.encode()) for character in text)]
    for token, start, stop in engine.model.tokenizer.spans(text):
        yield TokenSpan(id=token, text=text[start:stop], start=offsets[start], stop=offsets[stop])


def token_count(given: dict[str, Any], engine: Engine) -> TokenCount:
    """vLLM's reply."""
    request, tokenizer = _request(given, engine), engine.model.tokenizer
    if request.prompt is not None:
        tokens = tokenizer.encode(request.prompt, add_start=request.add_special_tokens)
    else:
        tokens = engine.chat.prompt(request.conversation(request.messages or [])).tokens
    reply = TokenCount(count=len(tokens), max_model_len=engine.max_model_len, tokens=tokens)
    if request.return_token_strs:
        reply["token_strs"] = list(map(tokenizer.token_text, tokens))
    return reply


def detokenize(given: dict[str, Any], engine: Engine) -> Detokenized:
    request = DetokenizeRequest.validated(given)
    served_name(engine, request.model)
    tokens = engine.prompts.token_ids(request.tokens, "tokens")
    return {"prompt": engine.model.tokenizer.decode(tokens)}


def _request(given: dict[str, Any], engine: Engine) -> TokenizeRequest:
    if len(given.keys() & {"inputs", "prompt", "messages"}) != 1:
        raise InvalidRequest("give exactly one of inputs, prompt and messages")
    refuse_unsupported(given, _UNSUPPORTED)
    # TGI's clients send a whole generation request.
    request = TokenizeRequest.validated(given, also_known={"parameters", *_UNSUPPORTED})
    for field, text in (("inputs", request.inputs), ("prompt", request.prompt)):
        if text and len(text.encode()) > MAX_TEXT_BYTES:
            raise InvalidRequest(f"{field} is over the limit of {MAX_TEXT_BYTES} bytes", field)
    served_name(engine, request.model)
    return request
