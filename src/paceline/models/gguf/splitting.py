"""How a byte-level tokenizer splits text into words. A GGUF file holds only the rule's name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Rule:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it has left
    takes_whole_words: bool = False  # a word that is a token skips the merges
    composes: bool = False  # text is first brought into Unicode's NFC, if the file does not say
    adds_start: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or sign joins the word after it
_SPACES = r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _like_gpt4(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    words = f"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+"
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{words}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|{_SPACES}",)


def _by_case(digits: int, ending: str = "") -> tuple[str]:
    """A capital letter starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    signs = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return (rf"{words}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|{_SPACES}",)


_LLAMA3 = Rule(_like_gpt4(digits=3), takes_whole_words=True, adds_start=True)

RULES: Mapping[str, Rule] = {
    name: rule
    for names, rule in {
        "gpt-2": Rule((_GPT2,)),
        "smollm refact starcoder": Rule((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": _LLAMA3,
        "smaug-bpe": replace(_LLAMA3, adds_start=False),  # SmolLM3
        "dbrx": Rule(_LLAMA3.patterns),  # Phi-4 and Granite 4
        "qwen2 deepseek-r1-qwen": Rule(_like_gpt4(digits=1), composes=True),
        "qwen35": Rule(_like_gpt4(digits=1, letters=r"\p{L}\p{M}")),
        "tekken pixtral": Rule(_by_case(digits=1), takes_whole_words=True, adds_start=True),
        "gpt-4o": Rule(_by_case(digits=3, ending=f"(?i:{_CONTRACTION})?"), takes_whole_words=True),
    }.items()
    for name in names.split()
}
"""By `tokenizer.ggml.pre`."""
