"""Writes the engine's output as TGI's whole reply or as its server-sent events."""

from statistics import fmean
from typing import cast

from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Choice, Completion, Delta, Event, FinishReason
from paceline.models import Model
from paceline.protocols.openai.replies import LEAST_LOGPROB, timing_object
from paceline.protocols.tgi import shapes
from paceline.protocols.tgi.errors import describe
from paceline.protocols.tgi.requests import GenerateRequest
from paceline.protocols.wire import to_json
from paceline.records import Logprobs


class TgiReply:
    """The reply to one request. Each answer's text begins with `opening`."""

    def __init__(
        self, request: GenerateRequest, submission: Submission, model: Model, opening: str
    ) -> None:
        self._parameters = request.parameters
        self._submission = submission
        self._tokenizer = model.tokenizer
        self._end_tokens = model.end_tokens
        self._opening = opening
        self._streamed: list[str] = []

    def whole(self, completion: Completion) -> tuple[shapes.Generation, Choice]:
        """The body of a reply that is not streamed, and the answer that it gives."""
        ranked = list(enumerate(completion.choices))
        if len(ranked) > 1:
            ranked.sort(key=lambda pair: -fmean(each.chosen for each in pair[1].logprobs or ()))
        (index, best), *others = ranked
        body: shapes.Generation = {
            "generated_text": self._opening + best.text,
            "timing": timing_object(completion.timing, self._submission.received),
        }
        if self._parameters.wants_details:
            body["details"] = cast(shapes.Details, self._details(index, best))
            if others:
                body["details"]["best_of_sequences"] = [
                    {"generated_text": self._opening + other.text, **self._details(at, other)}
                    for at, other in others
                ]
        return body, best

    def event(self, event: Event) -> str:
        """What a stream says of `event`. Its last token ends it: there is no `[DONE]`."""
        if isinstance(event, Completion):
            return ""
        document = self._token_event(event) if isinstance(event, Delta) else describe(event)[1]
        return f"data: {to_json(document)}\n\n"

    def _token_event(self, delta: Delta) -> shapes.GenerationEvent:
        assert delta.logprobs
        self._streamed.append(delta.text)
        count = len(self._streamed)
        event: shapes.GenerationEvent = {
            "index": count,
            "token": self._token(delta.token, delta.logprobs.chosen, delta.text),
            "generated_text": None,
            "details": None,
        }
        if self._parameters.top_n_tokens:
            event["top_tokens"] = self._alternatives(delta.logprobs)
        if delta.finish_reason:
            event["generated_text"] = self._opening + "".join(self._streamed)
        if delta.finish_reason and self._parameters.details:
            event["details"] = {
                "finish_reason": self._reason(delta.finish_reason, delta.token, count),
                "generated_tokens": count,
                "seed": self._submission.params.seed,
                "input_length": len(self._submission.prompt),
            }
        if delta.timing:
            event["timing"] = timing_object(delta.timing, self._submission.received)
        return event

    def _details(self, index: int, choice: Choice) -> shapes.AnswerDetails:
        tokens, scores = choice.tokens, choice.logprobs or []
        scored = zip(tokens, scores, self._pieces(choice), strict=True)
        details: shapes.AnswerDetails = {
            "finish_reason": self._reason(choice.finish_reason, tokens[-1], len(tokens)),
            "generated_tokens": len(tokens),
            # Sent again by itself, the seed would give the first of the draws.
            "seed": None if index else self._submission.params.seed,
            "prefill": self._prefill(choice) if self._parameters.decoder_input_details else [],
            "tokens": [self._token(token, score.chosen, text) for token, score, text in scored],
        }
        if self._parameters.top_n_tokens:
            details["top_tokens"] = list(map(self._alternatives, scores))
        return details

    def _pieces(self, choice: Choice) -> list[str]:
        """Each token's part of the text, as a stream would have sent it."""
        decoder = self._tokenizer.detokenizer()
        pieces = [decoder.push(token) for token in choice.tokens[:-1]]
        return [*pieces, choice.text[sum(map(len, pieces)) :]]

    def _prefill(self, choice: Choice) -> list[shapes.PrefillToken]:
        scores = (max(LEAST_LOGPROB, each.chosen) for each in choice.prompt_logprobs or ())
        return [
            {"id": token, "text": self._tokenizer.token_text(token), "logprob": logprob}
            for token, logprob in zip(self._submission.prompt, (None, *scores), strict=True)
        ]

    def _alternatives(self, logprobs: Logprobs) -> list[shapes.Token]:
        return [self._token(token, logprob, None) for token, logprob in logprobs.top]

    def _token(self, token: int, logprob: float, text: str | None) -> shapes.Token:
        """`text` is what it added to the answer. Clients leave special tokens out, so an end token
        that brings held-back text with it is not called one."""
        silent = token in self._end_tokens or not self._tokenizer.token_bytes(token)
        special = silent and not text
        return {
            "id": token,
            "text": self._tokenizer.token_text(token) if special or text is None else text,
            "logprob": max(LEAST_LOGPROB, logprob),
            "special": special,
        }

    def _reason(self, reason: FinishReason, last_token: int, count: int) -> shapes.TgiFinishReason:
        if reason == "length" or count == self._parameters.max_new_tokens:
            return "length"
        return "eos_token" if last_token in self._end_tokens else "stop_sequence"
