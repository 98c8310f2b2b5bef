"""The body of TGI's generation routes, and its translation for the engine."""

import contextlib
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field
from pydantic_core import from_json

from paceline.constraints import UINT64_MAX, at_most
from paceline.engine.decoding.grammar import (
    MAX_GRAMMAR_CHARACTERS,
    Grammar,
    json_grammar,
    regex_grammar,
)
from paceline.engine.engine import Engine
from paceline.engine.inputs.params import MAX_STOPS, Choices, MaxTokens, SamplingParams, TopLogprobs
from paceline.engine.inputs.submission import Submission
from paceline.errors import InvalidRequest
from paceline.protocols.wire import (
    StrictModel,
    log_unknown,
    read_object,
    refuse_unsupported,
    without_nulls,
)

MAX_REPEATED_CHARACTERS = 16 * 2**20  # of `inputs` in a reply, which `truncate` does not shorten

# Beside each key are the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "adapter_id": (),
    "typical_p": (),
    "watermark": (False,),
}
_SPARE_TOKENS = 64  # dropped after a cut in the text, since a cut changes the tokens near it


class GrammarChoice(BaseModel):
    type: Literal["json", "json_schema", "regex"]
    value: Any = Field(description="A JSON Schema, as an object or as text, or a pattern.")

    def grammar(self, field: str) -> Grammar:
        if self.type == "regex":
            return regex_grammar(self.value, field)
        schema = self.value
        if isinstance(schema, str):
            if len(schema) > MAX_GRAMMAR_CHARACTERS:
                rule = f"{field} is over the limit of {MAX_GRAMMAR_CHARACTERS} characters"
                raise InvalidRequest(rule, field)
            with contextlib.suppress(ValueError):  # it is then refused for being no object
                schema = from_json(schema)
        if self.type == "json_schema" and isinstance(schema, dict):
            schema = schema.get("schema", schema)  # this type puts a name beside the schema
        return json_grammar(schema, field)


class Parameters(StrictModel):
    """The bounds here are TGI's own, which are narrower than those of the other routes."""

    max_new_tokens: MaxTokens | None = Field(
        None, description="Cut to what is left of the context, which is also the default."
    )
    do_sample: bool = Field(False, description="Implied by `temperature`, `top_k` or `top_p`.")
    temperature: float = Field(1.0, gt=0)
    top_k: int | None = Field(None, gt=0)
    top_p: float | None = Field(None, gt=0, lt=1)
    repetition_penalty: float = 1.0
    frequency_penalty: float = Field(0.0, description="Times a token's share of the whole text.")
    seed: int | None = Field(None, ge=0, le=UINT64_MAX)
    stop: Annotated[list[str], at_most(MAX_STOPS)] = Field(
        [], description="The one that ends the answer stays in it."
    )
    truncate: int | None = Field(
        None, ge=1, description="Keep only the start token and the last ones."
    )
    return_full_text: bool | None = Field(None, description="True by default on `POST /` only.")
    details: bool = False
    decoder_input_details: bool = Field(False, description="Add the prompt's logprobs.")
    top_n_tokens: TopLogprobs = 0
    best_of: Choices = 1
    grammar: GrammarChoice | None = None

    @property
    def sampled(self) -> bool:
        return self.do_sample or self.temperature != 1 or bool(self.top_k or self.top_p)

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details

    def sampling_params(self, stream: bool) -> SamplingParams:
        """Every value is given, because TGI takes no defaults from the model."""
        if self.best_of > 1 and (stream or self.seed is not None or not self.sampled):
            raise InvalidRequest("best_of above 1 needs sampling, no seed and no stream", "best_of")
        if self.decoder_input_details and stream:
            raise InvalidRequest("decoder_input_details is not available in a stream")
        seed = secrets.randbits(64) if self.seed is None else self.seed
        scored = stream or self.wants_details or self.best_of > 1
        return SamplingParams(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature if self.sampled else 0,
            top_k=self.top_k or 0,
            top_p=self.top_p or 1,
            min_p=0,
            seed=seed if self.sampled else None,
            n=self.best_of,
            stop=self.stop,
            include_stop_str_in_output=True,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            logprobs=self.top_n_tokens if scored else None,
            prompt_logprobs=0 if self.decoder_input_details else None,
        )


class GenerateRequest(StrictModel):
    """A text to continue, with no chat template."""

    inputs: str = Field(min_length=1, examples=["Once upon a time"])
    parameters: Parameters = Field(
        Parameters.model_construct(do_sample=True),
        description="Without it, the answer is sampled.",
        examples=[{"max_new_tokens": 20}],
    )
    stream: bool = Field(False, description="Read by `POST /` only.")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Read a request's JSON, or raise `InvalidRequest`."""
        given = read_object(body)
        if isinstance(keys := given.get("parameters", {}), dict) and keys:
            keys = given["parameters"] = without_nulls(keys)
        request = cls.validated(given)
        refuse_unsupported(keys, _UNSUPPORTED)
        log_unknown(keys.keys() - Parameters.model_fields.keys() - _UNSUPPORTED.keys())
        return request

    def opening(self, by_default: bool) -> str:
        """What each answer's text begins with: the whole prompt, or nothing."""
        asked = self.parameters.return_full_text
        text = self.inputs if (by_default if asked is None else asked) else ""
        if len(text) * self.parameters.best_of > MAX_REPEATED_CHARACTERS:
            rule = f"inputs times best_of is over {MAX_REPEATED_CHARACTERS} characters"
            raise InvalidRequest(f"{rule}; set return_full_text to false", "inputs")
        return text

    def submission(self, engine: Engine, received: float, stream: bool) -> Submission:
        """The request as the engine takes it. This tokenises, so it can take a while."""
        grammar = self.parameters.grammar
        return Submission(
            id=f"gen-{secrets.token_hex(12)}",
            params=self.parameters.sampling_params(stream),
            prompt=self._prompt(engine),
            received=received,
            stream=stream,
            prompt_field="inputs",
            frequency_as_share=True,
            grammar=grammar.grammar("parameters.grammar") if grammar else None,
        )

    def _prompt(self, engine: Engine) -> list[int]:
        kept = self.parameters.truncate
        if kept is None or kept >= engine.max_model_len:  # it would cut no prompt enough to fit
            return engine.prompts.from_text(self.inputs)
        # Tokenising takes a hundred times a text's size in memory, so only its end is read.
        characters = 4 * (kept + _SPARE_TOKENS)
        while True:
            tokens = engine.model.tokenizer.encode(self.inputs[-characters:])
            if len(tokens) >= kept + _SPARE_TOKENS or characters >= len(self.inputs):
                break
            characters *= 2
        # A model needs its start token, so that counts as one of those kept.
        start = [token for token in engine.model.tokenizer.encode("") if [token] == tokens[:1]][:1]
        return start + tokens[max(len(tokens) - kept, 0) + len(start) :]
