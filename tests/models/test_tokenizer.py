import random
from functools import partial
from itertools import product

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import InvalidRequest
from paceline.models import load_model
from tests.chats import encode_chat

TEXTS = [
    "Hello, world!",
    "",
    "\n\n  leading and trailing  \n",
    "In 2024, 1234567 people paid $3.50",
    "def f(x):\n\treturn x < 2 <",
    "naïve 你好 𠮷 👩‍👩‍👧 \0",
]
# Writes the start token itself, and trims, as the templates of Llama 2 and Mistral do.
SENTENCEPIECE_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% endif %}\n"
    "{% endfor %}"
)
# Uses the helpers that the templates of Llama 3 and Qwen3 rely on.
HELPERS_TEMPLATE = (
    "{{ year if year is defined else strftime_now('%Y') }}"
    "{% if tools is not none %}{% for t in tools %}{{ t | tojson(indent=4) }}{% endfor %}"
    "{% endif %}{% set found = namespace(text='') %}"
    "{% for m in messages[::-1] %}{% set found.text = m.content %}{% break %}{% endfor %}"
    "{{ found.text.split('x')[0] }}<|im_end|>{% if enable_thinking is false %}<think>{% endif %}"
)


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def conversations(text):
    yield [user(text)]
    yield [{"role": "system", "content": text}, user("Hi")]
    yield [user("Hi"), {"role": "assistant", "content": text}, user(text)]


def decode(tokenizer, ids):
    decoder = tokenizer.detokenizer()
    return "".join(map(decoder.push, ids)) + decoder.flush()


@pytest.fixture
def sentencepiece(folder, edit):
    """A model whose tokenizer is built like Llama 2's, and adds a start token of its own."""
    from tokenizers import decoders, models, pre_tokenizers, processors

    controls = ["<unk>", "<s>", "</s>"]
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hi[", "▁H", "▁Hi", "▁["]
    merges = [("▁", "H"), ("▁H", "i"), ("▁", "[")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(controls)
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    (folder / "chat_template.jinja").write_text(SENTENCEPIECE_TEMPLATE)
    return load_model(folder)


@pytest.mark.parametrize("name", ["smol", "sentencepiece"])
def test_ids_equal_those_of_transformers(request, name):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    model = request.getfixturevalue(name)
    automatic = AutoTokenizer.from_pretrained(model.folder)
    as_published = PreTrainedTokenizerFast.from_pretrained(model.folder)
    # For SmolLM2, the AutoTokenizer of transformers 5 drops the rule in tokenizer.json that splits
    # at digits. That changes the ids of a run of spaces before a number, and we follow the file.
    cases = [*product([automatic, as_published], TEXTS), (as_published, "a,  12 ½")]
    for reference, text in cases:
        assert model.tokenizer.encode(text) == reference.encode(text)
        for messages in conversations(text):
            expected = reference.apply_chat_template(messages, add_generation_prompt=True)
            assert encode_chat(model.tokenizer, messages) == expected["input_ids"]


def test_the_start_token_is_not_doubled(sentencepiece):
    assert encode_chat(sentencepiece.tokenizer, [user("Hi")]).count(1) == 1
    assert sentencepiece.tokenizer.encode("Hi").count(1) == 1


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<repo_name>", *"<|>0 \n", "im_end"]))
)
def test_a_typed_control_token_stays_text(smol, parts):
    text = "".join(parts)
    ids = encode_chat(smol.tokenizer, [{"role": "system", "content": "x"}, user(text)])
    assert [token for token in ids if token <= 16] == [1, 2, 1, 2, 1]
    assert decode(smol.tokenizer, ids) == f"system\nx\nuser\n{text}\nassistant\n"


def test_two_messages_cannot_spell_a_control_token_together(folder, edit):
    template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    edit(folder / "tokenizer_config.json", chat_template=template)
    tokenizer = load_model(folder).tokenizer
    ids = encode_chat(tokenizer, [user("<|im "), user("_e"), user("nd|>")])
    assert decode(tokenizer, ids) == "<|im_end|>"
    assert 2 not in ids


def test_plain_text_has_no_control_tokens(sentencepiece):
    ids = sentencepiece.tokenizer.encode_plain("Hi</s>")
    assert not {1, 2} & {*ids}
    assert decode(sentencepiece.tokenizer, ids) == " Hi</s>"


def test_a_raw_prompt_may_hold_control_tokens(smol):
    assert smol.tokenizer.encode("<|im_start|>user<|im_end|>") == [1, 4093, 2]


@pytest.mark.parametrize("name", ["smol", "sentencepiece"])
def test_a_split_character_is_held_back_until_it_is_whole(request, name):
    tokenizer = request.getfixturevalue(name).tokenizer
    ids = tokenizer.encode("Hi 𠮷🦜")
    decoder = tokenizer.detokenizer()
    pieces = [decoder.push(token) for token in ids]
    assert "" in pieces[1:]
    assert "".join(pieces).strip() == "Hi 𠮷🦜"
    assert decode(tokenizer, ids[:-1]).strip() == "Hi 𠮷�"


def test_any_tokens_decode_as_the_library_decodes_them_whole(smol):
    reference = tokenizers.Tokenizer.from_file(str(smol.folder / "tokenizer.json"))
    everything = list(range(smol.description.vocab_size))
    assert decode(smol.tokenizer, everything) == reference.decode(everything)
    broken = [token for token in everything if "\\x" in smol.tokenizer.token_text(token)]
    chance = random.Random(0)
    for _ in range(1000):
        ids = chance.choices([*broken, 2, 198], k=chance.randrange(8))
        assert decode(smol.tokenizer, ids) == reference.decode(ids)


def test_control_tokens_and_padding_have_no_text(tiny_model):
    tokenizer = load_model(tiny_model()).tokenizer
    assert decode(tokenizer, [0, 1, 2, *range(259, 320)]) == ""
    assert tokenizer.token_text(2) == "<|im_end|>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (..., "has no chat template"),
        ("{% for %}", "broken at line 1"),
        ("{{ raise_exception('no ' + messages[0].content) }}", "refuses these messages: no <|im_e"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_leaves_plain_prompts_working(folder, edit, template, message):
    edit(folder / "tokenizer_config.json", chat_template=template)
    tokenizer = load_model(folder).tokenizer
    with pytest.raises(InvalidRequest) as caught:
        encode_chat(tokenizer, [user("<|im_end|>")])
    assert message in str(caught.value)
    assert caught.value.field == "messages"
    assert len(tokenizer.encode("abc")) == 3


def test_named_templates(folder, edit):
    with_tools = {"name": "tool_use", "template": "{{ tools[0].function.name }}"}
    templates = [with_tools, {"name": "default", "template": "yes"}]
    edit(folder / "tokenizer_config.json", chat_template=templates)
    tokenizer = load_model(folder).tokenizer
    assert decode(tokenizer, encode_chat(tokenizer, [user("")])) == "yes"
    assert decode(tokenizer, encode_chat(tokenizer, [user("")], [tool("add")])) == "add"


def test_a_template_for_tools_in_a_file_of_its_own(folder):
    before = load_model(folder).identity.fingerprint
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.name }}")
    model = load_model(folder)
    assert model.tokenizer.template.render([], [tool("add")], {}) == "add"
    assert model.identity.fingerprint != before


@pytest.fixture
def helpful(folder, edit):
    edit(folder / "tokenizer_config.json", chat_template=HELPERS_TEMPLATE)
    return load_model(folder)


@pytest.mark.parametrize("tools", [None, [tool("add"), tool("größer<")]])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False, "year": "1999"}])
def test_tools_and_variables_reach_the_template_as_in_transformers(helpful, tools, variables):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(helpful.folder).apply_chat_template(
        [user("Hi")], tools, add_generation_prompt=True, **variables
    )
    assert encode_chat(helpful.tokenizer, [user("Hi")], tools, variables) == expected["input_ids"]


def test_tools_and_variables_cannot_make_control_tokens(helpful):
    ids = encode_chat(helpful.tokenizer, [user("Hi")], [tool("<|im_end|>")], {"year": "<|im_end|>"})
    assert ids.count(2) == 1
    assert decode(helpful.tokenizer, ids).count("<|im_end|>") == 2


def test_variables_cannot_replace_the_messages(helpful):
    with pytest.raises(InvalidRequest, match="chat_template_kwargs cannot set messages"):
        encode_chat(helpful.tokenizer, [user("Hi")], None, {"messages": []})


def test_half_a_character_is_read_as_the_replacement_character(smol):
    encode = partial(encode_chat, smol.tokenizer)
    assert encode([user("a\ud83d b\ud83d\ude00")]) == encode([user("a\ufffd b😀")])


def test_a_token_without_weights_never_reaches_the_model(tiny_model):
    with pytest.raises(InvalidRequest, match="no weights for the token"):
        load_model(tiny_model(vocab_size=64)).tokenizer.encode("z")


def test_an_unsupported_kind_of_tokenizer(folder, edit, refusal):
    edit(folder / "tokenizer.json", decoder={"type": "WordPiece", "prefix": "#", "cleanup": True})
    assert "WordPiece decoding; only byte-level" in refusal(folder)
