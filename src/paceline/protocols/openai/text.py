"""The choices of a reply to a prompt, which may echo it."""

from collections import defaultdict
from collections.abc import Iterable

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Delta
from paceline.models import Tokenizer
from paceline.protocols.openai import shapes
from paceline.protocols.openai.replies import LEAST_LOGPROB, OpenAIReply, scored
from paceline.protocols.openai.requests import CompletionRequest
from paceline.records import Logprobs


class _Cursor:
    """Where in a choice's text the next token starts. A character can span several tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.detokenizer()
        self.offset = 0

    def move(self, token: int, in_prompt: bool) -> str:
        """The text that a token adds. A control token is spelled out only in a prompt."""
        text = self._decoder.push(token)
        if in_prompt and not self._tokenizer.token_bytes(token):
            text += self._tokenizer.token_text(token)
        self.offset += len(text)
        return text

    def end_prompt(self) -> str:
        text = self._decoder.flush()
        self.offset += len(text)
        return text


class CompletionReply(OpenAIReply):
    _WHOLE_OBJECT = _CHUNK_OBJECT = "text_completion"

    def __init__(
        self, request: CompletionRequest, submission: Submission, name: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, submission, name, tokenizer)
        self._echoes_only = request.echoes_only
        self._cursors: dict[int, _Cursor] = defaultdict(lambda: _Cursor(tokenizer))  # by choice
        self._echoes: list[tuple[str, list[int], int]] = []  # by prompt
        if request.echo:
            prompts = submission.branches or [submission.prompt]
            self._echoes = list(map(self._echo, request.listed_prompts, prompts))

    def _echo(self, given: object, tokens: list[int]) -> tuple[str, list[int], int]:
        """A prompt's text and tokens, and how many characters the tokenizer put before it."""
        cursor = _Cursor(self._tokenizer)
        spelled = "".join([*(cursor.move(token, True) for token in tokens), cursor.end_prompt()])
        text = given if isinstance(given, str) else spelled
        return text, tokens, len(spelled) - len(text)

    def _choice(self, index: int, choice: Choice) -> shapes.TextChoice:
        return self._part(index, choice, first=True)

    def _chunk_choice(self, delta: Delta, first: bool) -> shapes.TextChoice:
        return self._part(delta.index, delta, first)

    def _part(self, index: int, part: Choice | Delta, first: bool) -> shapes.TextChoice:
        text, tokens, ending = part.text, scored(part), part.finish_reason
        columns: shapes.TextLogprobs | None = None
        if tokens is not None:
            columns = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self._echoes_only:
            text, tokens, ending = "", None, "length"
        if first and self._echoes:
            prompt, prompt_tokens, added = self._echoes[index // self.submission.params.n]
            text = prompt + text
            if columns and part.prompt_logprobs is not None:
                cursor = self._cursors[index]
                cursor.offset = -added
                scores = zip(prompt_tokens, [None, *part.prompt_logprobs], strict=True)
                self._add_columns(columns, cursor, scores, in_prompt=True)
                cursor.end_prompt()
        if columns and tokens:
            self._add_columns(columns, self._cursors[index], tokens, in_prompt=False)
        return {"index": index, "text": text, "logprobs": columns, "finish_reason": ending}

    def _add_columns(
        self,
        columns: shapes.TextLogprobs,
        cursor: _Cursor,
        tokens: Iterable[tuple[int, Logprobs | None]],
        in_prompt: bool,
    ) -> None:
        for token, logprobs in tokens:
            columns["tokens"].append(self._tokenizer.token_text(token))
            chosen = max(LEAST_LOGPROB, logprobs.chosen) if logprobs else None
            columns["token_logprobs"].append(chosen)
            columns["top_logprobs"].append(self._top(token, logprobs) if logprobs else None)
            columns["text_offset"].append(max(0, cursor.offset))
            cursor.move(token, in_prompt)

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}  # OpenAI lists the chosen token here too, likely or not
        for other, logprob in (*logprobs.top, (token, logprobs.chosen)):
            top.setdefault(self._tokenizer.token_text(other), max(LEAST_LOGPROB, logprob))
        return top

    def _counts(self, output_tokens: int) -> shapes.Usage:
        return super()._counts(0 if self._echoes_only else output_tokens)
