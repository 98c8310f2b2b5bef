"""The bodies of Ollama's requests, and their translation for the engine."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SkipValidation

from paceline.constraints import Probability, RepetitionPenalty, Temperature, TopK, at_most
from paceline.engine.decoding.grammar import Grammar, json_grammar
from paceline.engine.engine import Engine
from paceline.engine.inputs.conversation import MAX_TOOLS, Conversation, Message, Tool
from paceline.engine.inputs.params import Penalty, SamplingParams, SamplingSeed, TopLogprobs
from paceline.engine.inputs.submission import Submission
from paceline.errors import InvalidRequest
from paceline.protocols.scoped import ScopedRequest
from paceline.protocols.wire import Part, listed, log_unknown, refuse_unsupported, without_nulls

PREFIX = "/api/"
MEDIA_TYPE = "application/x-ndjson"

_NO_IMAGES = "images are not supported; Paceline's models take only text"
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "template": ("",),
    "_debug_render_only": (False,),
}
# How to load and run the model, which here the server's own settings decide.
_OPTIONS_WITHOUT_EFFECT = (
    *("draft_num_predict", "main_gpu", "num_batch", "num_ctx", "num_gpu", "num_keep"),
    *("num_thread", "numa", "low_vram", "f16_kv", "use_mlock", "use_mmap"),
)
_AT_ONCE = (0, "0", "0s", "0m", "0h")


class Options(Part):
    """What is left out is the model's own default."""

    num_predict: int | None = Field(None, description="The longest answer; below 1, no limit.")
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    seed: SamplingSeed | None = None
    stop: SkipValidation[list[str]] = Field([])
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: int = Field(-1, description="0 turns penalties off; else they see all tokens.")
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0


class _Request(ScopedRequest):
    keep_alive: float | str | None = Field(None, description="Has no effect.")


class _GenerationRequest(_Request):
    stream: bool = True
    options: Options = Field({}, validate_default=True)
    format: Literal["", "json"] | dict[str, Any] = Field("", description="`json`, or a schema.")
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        refuse_unsupported(given, _UNSUPPORTED)
        if given.get("images"):
            raise InvalidRequest(_NO_IMAGES, "images")
        request = cls.validated(given, also_known=(*_UNSUPPORTED, "images", "shift", "truncate"))
        options = without_nulls(given.get("options", {}))
        refuse_unsupported(options, {"typical_p": (1,)})
        unknown = options.keys() - {*Options.model_fields, *_OPTIONS_WITHOUT_EFFECT, "typical_p"}
        log_unknown(f"options.{key}" for key in unknown)
        if request.only_loads and request.keep_alive in _AT_ONCE:
            rule = "a model leaves memory only when another needs the room"
            raise InvalidRequest(f"keep_alive cannot unload: {rule}", "keep_alive")
        return request

    @property
    @abstractmethod
    def only_loads(self) -> bool: ...

    def submission(self, engine: Engine, request_id: str, received: float) -> Submission:
        if self.only_loads:  # weights are loaded for a request, so this is the smallest one
            engine.model.require("generate")
            return Submission(request_id, [0], SamplingParams(max_tokens=1), received)
        return self._submission(engine, request_id, received)

    @abstractmethod
    def _submission(self, engine: Engine, request_id: str, received: float) -> Submission: ...

    def _params(self) -> SamplingParams:
        options = self.options
        penalised = options.repeat_last_n != 0
        return SamplingParams(
            max_tokens=max(options.num_predict or 0, 0) or None,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            seed=options.seed,
            stop=options.stop,
            repetition_penalty=options.repeat_penalty if penalised else 1.0,
            presence_penalty=options.presence_penalty if penalised else 0.0,
            frequency_penalty=options.frequency_penalty if penalised else 0.0,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _grammar(self) -> Grammar | None:
        if self.format == "":
            return None
        return json_grammar({"type": "object"} if self.format == "json" else self.format, "format")

    def _chat(
        self, messages: list[Message], engine: Engine, request_id: str, received: float, **more: Any
    ) -> Submission:
        level = None if isinstance(self.think, bool) else self.think
        conversation = Conversation(
            messages,
            response_format=self._grammar(),
            reasoning_effort="none" if self.think is False else level,
            template_variables={"enable_thinking": True} if self.think else None,
            **more,
        )
        return engine.chat.submission(
            conversation,
            self._params(),
            request_id,
            received,
            self.stream,
            self.background,
            self.scope.user,
            self.scope.salt,
        )


class ToolFunction(Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class OllamaTool(Part):
    function: ToolFunction


class OllamaChatRequest(_GenerationRequest):
    """A conversation to answer. With no messages, the model is only loaded."""

    messages: SkipValidation[list[dict[str, Any]]] = Field(
        [], examples=[[{"role": "user", "content": "Hello"}]]
    )
    tools: Annotated[list[OllamaTool], at_most(MAX_TOOLS)] = Field([])

    @property
    def only_loads(self) -> bool:
        return self.messages == []

    def _submission(self, engine: Engine, request_id: str, received: float) -> Submission:
        messages = [_message(*each) for each in listed(self.messages, "messages")]
        last, functions = messages[-1], (tool.function for tool in self.tools)
        return self._chat(
            messages,
            engine,
            request_id,
            received,
            tools=[Tool(it.name, it.description, it.parameters) for it in functions],
            continue_last=last["role"] == "assistant" and not last.get("tool_calls"),
        )


class OllamaGenerateRequest(_GenerationRequest):
    """One message to answer. With no prompt, the model is only loaded."""

    prompt: str = Field("", examples=["Hello"])
    system: str = ""
    raw: bool = Field(False, description="Continue the prompt as it stands, with no template.")
    context: SkipValidation[list[int]] = Field([], description="From the reply to go on from.")

    @property
    def only_loads(self) -> bool:
        return not self.prompt

    def _submission(self, engine: Engine, request_id: str, received: float) -> Submission:
        if self.raw:
            if self.system or self.context:
                raise InvalidRequest("raw cannot be given with system or context", "raw")
            return Submission(
                request_id,
                engine.prompts.from_text(self.prompt),
                self._params(),
                received,
                self.stream,
                background=self.background,
                scope=self.scope,
                grammar=self._grammar(),
            )
        said = {"system": self.system, "user": self.prompt}
        messages: list[Message] = [{"role": r, "content": text} for r, text in said.items() if text]
        submission = self._chat(messages, engine, request_id, received)
        submission.prompt_field = "prompt"
        if self.context:
            submission.prompt = self._after_context(engine, submission.prompt)
            submission.scope = self.scope  # it no longer starts with a system message to share
        return submission

    def _after_context(self, engine: Engine, prompt: list[int]) -> list[int]:
        if not isinstance(self.context, list):
            raise InvalidRequest("context must be the list of ids from an earlier reply", "context")
        engine.prompts.check_count(len(self.context), "context")
        start = engine.model.tokenizer.encode("")  # which the context has already
        repeated = len(start) if prompt[: len(start)] == start else 0
        return engine.prompts.token_ids(self.context, "context") + prompt[repeated:]


class _EmbeddingRequest(_Request):
    truncate: bool = Field(False, description="Cut a text that is too long, and do not refuse it.")
    dimensions: int = Field(0, ge=0, description="Keep this many, and normalise again; 0 is all.")
    prompt_name: str | None = Field(None, description="Which of the model's prompts comes first.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        return cls.validated(given, also_known=["options"])

    def _submission(
        self, texts: list[Any], field: str, engine: Engine, request_id: str, received: float
    ) -> Submission:
        return engine.texts.embedding(
            texts or ["load"],  # weights are loaded for a request, so one is made up
            request_id,
            received,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions or None,
            truncate=self.truncate,
            background=self.background,
            scope=self.scope,
            field=field,
        )


class OllamaEmbedRequest(_EmbeddingRequest):
    """Texts to turn into vectors. With none, the model is only loaded."""

    input: SkipValidation[str | list[str]] = Field("", examples=["Hello"])

    @property
    def texts(self) -> list[Any]:
        if isinstance(self.input, list):
            return self.input
        return [] if self.input == "" else [self.input]

    def submission(self, engine: Engine, request_id: str, received: float) -> Submission:
        return self._submission(self.texts, "input", engine, request_id, received)


class OllamaEmbeddingsRequest(_EmbeddingRequest):
    """The older form, for one text."""

    prompt: str = Field("", examples=["Hello"])

    @property
    def texts(self) -> list[Any]:
        return [self.prompt] if self.prompt else []

    def submission(self, engine: Engine, request_id: str, received: float) -> Submission:
        return self._submission(self.texts, "prompt", engine, request_id, received)


class ShowRequest(Part):
    model: str | None = None
    name: str | None = Field(None, description="Its older name.")


def _message(place: str, given: Mapping[str, Any]) -> Message:
    """Ollama's clients leave out an empty content, and its server takes a role in any case."""
    if given.get("images"):
        raise InvalidRequest(f"{place}: {_NO_IMAGES}", f"{place}.images")
    role, content = given.get("role"), given.get("content")
    return {
        **given,
        "role": role.lower() if isinstance(role, str) else role,
        "content": "" if content is None else content,
        "name": given.get("tool_name") or given.get("name"),
    }
