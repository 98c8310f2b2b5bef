"""Compiles grammars on threads of its own, so that no step and no event loop waits for one."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from paceline.engine.decoding.grammar import Grammar
from paceline.errors import Unavailable
from paceline.models import Model

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from paceline.engine.decoding.grammar_matcher import GrammarMatcher

_THREADS = 2  # so that one slow schema does not hold up the next
# llguidance follows a schema's references by recursion, and a long chain overflows a usual stack.
_STACK_BYTES = 128 * 2**20

_starting_a_thread = threading.Lock()  # the stack size is a setting of the whole process


class GrammarCompiler:
    """Any thread may use it. Until one does, it has no threads and has loaded nothing."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._workers = ThreadPoolExecutor(_THREADS, "paceline-grammar")
        self._vocabulary: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._checked: Grammar | None = None

    def compile(self, grammar: Grammar) -> Future["GrammarMatcher"]:
        """A matcher at the grammar's start, for one request, or else an `InvalidRequest`.

        Nothing is cached: a matcher's copies share a lock and a limit, and so would fail together.
        """
        with _starting_a_thread:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                return self._workers.submit(self._compile, grammar)
            except RuntimeError:  # the workers have been shut down
                raise Unavailable("the model has been closed") from None
            finally:
                threading.stack_size(usual)

    def check(self, grammar: Grammar) -> None:
        """Wait to learn that a grammar compiles. A list of prompts asks this of one many times."""
        if grammar != self._checked:
            self.compile(grammar).result()
            self._checked = grammar

    def close(self) -> None:
        with self._indexing:
            self._vocabulary = None
        self._workers.shutdown(wait=False)

    def _compile(self, grammar: Grammar) -> "GrammarMatcher":
        from paceline.engine.decoding import grammar_matcher  # keeps llguidance out of the launch

        with self._indexing:
            vocabulary = self._vocabulary or grammar_matcher.index_vocabulary(self._model)
            self._vocabulary = vocabulary
        return grammar_matcher.GrammarMatcher.start(grammar, vocabulary)
