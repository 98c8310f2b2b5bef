"""A tokenizer that is made from a file's metadata gives the ids of the checkpoint's."""

import pytest

from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.models.gguf import source, vocabulary
from tests.chats import encode_chat
from tests.models.gguf.writing import converted, vocabulary_of

TEXTS = ["Hello,  world!\n\n  12345 isn't\t🦙 e\u0301 ", "<|im_start|>中文<|im_end|> x", " "]
CONTROL, USER_DEFINED, UNUSED, BYTE = 3, 4, 5, 6


@pytest.fixture
def tokenizer(file, path):
    """`tokenizer(tokens, key=value)` has these tokens: each a spelling, or that and its type."""

    def load(tokens, /, **keys):
        typed = [token if isinstance(token, tuple) else (token, 1) for token in tokens]
        spellings, types = map(list, zip(*typed, strict=True))
        keys = {"tokens": spellings, "token_type": types} | keys
        file.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return load_model(file.write(path))

    return load


def spelled(model, text):
    return [model.tokenizer.token_text(token) for token in model.tokenizer.encode(text)]


def test_a_real_vocabulary(smol, tiny_model, path):
    file = converted(tiny_model(vocab_size=49_152, hidden_size=8, head_dim=2))
    file.metadata |= vocabulary_of(smol.folder) | {"tokenizer.ggml.pre": "smollm"}
    ours, theirs = load_model(file.write(path)).tokenizer, smol.tokenizer
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        chat = [{"role": "user", "content": text}]
        assert encode_chat(ours, chat) == encode_chat(theirs, chat)
    assert all(ours.token_bytes(token) == theirs.token_bytes(token) for token in range(49_152))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "He|'s| aB|'|S| 1234|,|\n|é|\u0301/"),
        ("smollm", "He|'s| aB|'|S| |1|2|3|4|,|\n|é|\u0301/"),
        ("llama-bpe", "He|'s| aB|'S| |123|4|,\n|é|\u0301/"),
        ("qwen2", "He|'s| aB|'S| |1|2|3|4|,\n|é|\u0301/"),
        ("qwen35", "He|'s| aB|'S| |1|2|3|4|,\n|é\u0301|/"),
        ("tekken", "He|'s| a|B|'S| |1|2|3|4|,\n|é\u0301|/"),
        ("gpt-4o", "He's| a|B'S| |123|4|,\n|é\u0301|/"),
    ],
)
def test_splitting_rules(file, path, rule, words):
    file.metadata["tokenizer.ggml.pre"] = rule
    text, backend = words.replace("|", ""), load_model(file.write(path)).tokenizer._backend
    pieces = backend.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


def test_the_types_of_tokens_and_the_ends(tokenizer):
    ends = [("<|eot_id|>", CONTROL), ("<|end|>", CONTROL)]
    tokens = [("<s>", CONTROL), ("</s>", CONTROL), *ends, ("<think>", USER_DEFINED), *"<s>a", "aa"]
    keys = {"merges": ["a a"], "bos_token_id": 0, "eos_token_id": 1, "pre": "llama-bpe"}
    model = tokenizer([*tokens, ("[PAD10]", USER_DEFINED), ("[PAD11]", UNUSED)], **keys)
    assert spelled(model, "aaa<think></s>") == ["<s>", "aa", "a", "<think>", "</s>"]
    assert model.tokenizer.encode_plain("<s>") == [5, 6, 7]
    assert [model.tokenizer.token_bytes(i) for i in (0, 4, 10, 11)] == [b"", b"<think>", b"", b""]
    assert model.end_tokens == {1, 2, 3}
    assert spelled(tokenizer(tokens, **keys, add_bos_token=False), "a") == ["a"]
    assert tokenizer([*tokens, ("<|return|>", CONTROL)], **keys).end_tokens == {1, 2, 10}


def test_sentencepiece_merges_by_score(tokenizer):
    tokens = [("<s>", CONTROL), ("<0xC3>", BYTE), ("<0xA9>", BYTE), *"▁abc", "ab", "bc", "▁a"]
    keys = {"model": "llama", "bos_token_id": 0, "eos_token_id": 0}
    model = tokenizer(tokens, scores=[0.0] * 7 + [-2.0, -1.0, -3.0], **keys)
    assert spelled(model, "abc é") == ["<s>", " a", "bc", " ", r"\xc3", r"\xa9"]
    assert spelled(model, "<s>a") == ["<s>", "<s>", " a"]
    assert model.tokenizer.decode(model.tokenizer.encode_plain("abc é")) == "abc é"
    model = tokenizer(tokens, **{"metaspace.prepend_scheme": "first"})
    assert spelled(model, " a<s>a") == ["<s>", " a", "<s>", "a"]
    model = tokenizer(tokens, scores=[0.0] * 7 + [-1.0, -2.0, -3.0], add_space_prefix=False, **keys)
    assert spelled(model, "abc a") == ["<s>", "ab", "c", " a"]


def test_gemma_4_lists_its_merges_and_keeps_its_markers_from_users(tokenizer):
    tokens = [("<bos>", CONTROL), ("<|a>", USER_DEFINED), *"▁a<|>", "▁a"]
    model = tokenizer(tokens, model="gemma4", merges=["▁ a"], bos_token_id=0, eos_token_id=0)
    assert spelled(model, "a a<|a>") == ["<bos>", "a", " a", "<|a>"]
    assert model.tokenizer.encode_plain("<|a>") == [4, 5, 3, 6]


def test_the_merges_of_a_large_vocabulary_are_made_once(tokenizer, path, monkeypatch):
    monkeypatch.setattr(source, "_CACHED_FROM_TOKENS", 3)
    model = tokenizer(["a", "b", "ab", "ba"], merges=["b a", "a b"], eos_token_id=-1)
    (saved,) = model.identity.cache_folder().glob("merges-*")
    saved.write_bytes(saved.read_bytes().replace(b'"b", "a"', b'"a", "b"'))
    assert load_model(path).tokenizer.encode_plain("aba") == [0, 3]
    monkeypatch.delattr(source, "read_merges")
    assert load_model(path).tokenizer.encode_plain("aba") == [0, 3]


def test_tokens_whose_merges_would_fill_the_memory(tokenizer, monkeypatch):
    with pytest.raises(PacelineError, match="far longer than SentencePiece's"):
        tokenizer(["a" * n for n in range(1, 2000)], model="llama", scores=[0.0] * 1999)
    monkeypatch.setattr(vocabulary, "MAX_MERGES", 20)
    with pytest.raises(PacelineError, match="has 21 or more merges, and the limit is 20"):
        tokenizer(["a" * n for n in range(1, 10)], model="llama", scores=[0.0] * 9)


def test_a_template_for_tools(file, path):
    file.metadata["tokenizer.chat_template.tool_use"] = (
        "{{ tools[0].function.name }}{{ eos_token }}"
    )
    tokenizer, tool = load_model(file.write(path)).tokenizer, {"function": {"name": "add"}}
    assert tokenizer.template.render([], [tool], {}) == "add<|im_end|>"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "default"}, 'tokenizer.ggml.pre is "default", and only gpt-2,'),
        ({"model": "t5"}, 'tokenizer.ggml.model is "t5"'),
        ({"tokens": ["a", "c", "ab"]}, "merges do not fit the tokens: .*`b`"),
        ({"merges": ["ab ab"]}, 'merges has "ab ab", which makes no token'),
        ({"tokens": ["a", "ab", "ab"]}, 'has "ab" twice'),
        ({"token_type": [1]}, "must have a value for each token"),
        ({"add_bos_token": "yes"}, "must be true or false"),
    ],
    ids=str,
)
def test_a_vocabulary_that_cannot_be_followed(tokenizer, keys, message):
    with pytest.raises(PacelineError, match=message):
        tokenizer(["a", "b", "ab"], **{"merges": ["a b"]} | keys)
