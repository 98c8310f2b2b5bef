"""The prompt and the sharing, on real models and without HTTP."""

import json
import math
import shutil
from itertools import permutations

import pytest

from paceline import LLM, InvalidRequest, SamplingParams
from paceline.protocols.decisions import Decision, DecisionRequest
from paceline.protocols.decisions.readers.prompt import FRAME, word
from paceline.records import BLOCK_TOKENS
from tests.chats import encode_chat
from tests.serving import Gate

TEXT = "I was charged twice for my order. Please send my money back."
QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Does the customer want a refund?"},
    "team": {
        "type": "choice",
        "instructions": "Which team should answer?",
        "criteria": {"billing": "payments", "billing fraud": None, "shipping": "parcels"},
    },
    "mood": {"type": "score", "instructions": "How is the mood?", "criteria": ["calm", "angry"]},
}


def gated(model, **settings):
    llm = LLM(model, **settings)
    llm._engine._loop.runner = Gate(llm._engine._loop.runner)
    return llm


@pytest.fixture(scope="module")
def llm(smol):
    with gated(smol.name) as llm:
        yield llm


def prepared(llm, state, questions):
    request = DecisionRequest.of({"state": state, "questions": questions})
    return Decision(request, llm._engine, "id", 0).submission


def counted(llm, state, questions):
    """The reply, and how many tokens the runner was given for it."""
    steps = llm._engine._loop.runner.steps
    steps.clear()
    return llm.decide(state, questions), sum(count for step in steps for _, count in step)


def nouls(*texts):
    return {text: {"type": "noul", "instructions": text} for text in texts}


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_text_is_computed_once_wherever_it_ends_in_a_block(tiny_model, prefix_cache):
    questions = nouls("A?", "Be?", "Cee?")
    with gated(tiny_model(), prefix_cache=prefix_cache) as llm:
        for length in range(1, 2 * BLOCK_TOKENS + 2):  # each letter is a token
            state = chr(ord("A") + length) * length
            submission = prepared(llm, state, questions)
            once = len(submission.prompt) + sum(map(len, submission.branches))
            reply, computed = counted(llm, state, questions)
            usage = reply["usage"]
            assert usage["input_tokens"] == once
            assert computed == once - usage["cached_tokens"]
            assert prefix_cache or usage["cached_tokens"] == 0


def test_further_questions_on_a_text_of_190_tokens_cost_few_tokens(llm, smol):
    first, second = (opening + " word" * 189 for opening in ("One", "Two"))
    assert len(smol.tokenizer.encode(first)) == 190
    asked = ["Does the customer ask for a refund?", "Is the customer angry?", "Is it about a bill?"]
    _, one = counted(llm, first, nouls(asked[0]))
    _, three = counted(llm, second, nouls(*asked))
    reply, again = counted(llm, first, nouls(asked[1]))
    assert one > 190
    assert three <= 1.25 * one
    assert again <= 0.2 * one
    assert reply["usage"]["cached_tokens"] >= len(prepared(llm, first, QUESTIONS).prompt) - 15


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prefix_cache": False, "max_num_batched_tokens": 7},
        {"max_num_seqs": 1, "policy": "static"},
        {"kv_cache_tokens": 320, "policy": "continuous"},
    ],
)
def test_an_answer_depends_on_neither_its_company_nor_the_settings(tiny_model, settings):
    with LLM(tiny_model(), prefix_cache=False) as llm:
        alone = {n: llm.decide(TEXT, {n: q})["answers"][n] for n, q in QUESTIONS.items()}
    with LLM(tiny_model(), **settings) as llm:
        for names in (list(QUESTIONS), list(QUESTIONS)[::-1]):
            together = llm.decide(TEXT, {name: QUESTIONS[name] for name in names})["answers"]
            assert together == alone
            assert list(together) == names


@pytest.mark.parametrize("state", [TEXT, "1", "Ends in a colon:", "日本語", "a  \n\n b."])
def test_the_two_parts_make_the_prompt_that_the_chat_template_would(llm, smol, state):
    questions = nouls("Is it?", "“é” 1?", "1")
    submission = prepared(llm, state, questions)
    asked = DecisionRequest.of({"state": state, "questions": questions}).questions.values()
    for question, branch, labels in zip(asked, submission.branches, submission.labels, strict=True):
        wording = word(question)
        content = FRAME.format(state=state, question=wording.questions[0])
        whole = encode_chat(smol.tokenizer, [{"role": "user", "content": content}])
        for label, answer in zip(labels, wording.answers, strict=True):
            expected = whole + smol.tokenizer.encode(answer)
            assert [*submission.prompt, *branch, label] == expected


def next_words(llm, smol, state, question, reply):
    """What ordinary generation says of the likeliest tokens to follow the start of a reply."""
    content = FRAME.format(state=state, question=question)
    tokenizer = smol.tokenizer
    prompt = encode_chat(tokenizer, [{"role": "user", "content": content}]) + tokenizer.encode(
        reply
    )
    (choice,) = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=20)).choices
    return {tokenizer.token_text(token): math.exp(p) for token, p in choice.logprobs[0].top}


def test_a_noul_is_the_models_own_odds_of_yes_against_no(llm, smol):
    question = QUESTIONS["refund"]
    asked = question["instructions"]
    odds = next_words(llm, smol, TEXT, asked, "According to the text, the answer is")
    expected = odds[" yes"] / (odds[" yes"] + odds[" no"])
    assert llm.decide(TEXT, {"q": question})["answers"]["q"]["noul"] == pytest.approx(expected)


def test_a_choice_is_the_mean_odds_over_its_orders_less_those_of_a_blank_text(llm, smol):
    def mean_odds(state):
        product = [1, 1, 1]
        for order in ("dark blue, dark green, red", "dark green, red, dark blue",
                      "red, dark blue, dark green"):  # fmt: skip
            asked = f"What colour is the car?\nOptions: {order}"
            first, second = (
                next_words(llm, smol, state, asked, reply) for reply in ("Answer:", "Answer: dark")
            )
            dark = first[" dark"] / (first[" dark"] + first[" red"])
            blue = second[" blue"] / (second[" blue"] + second[" green"])
            shares = (dark * blue, 1 - dark, dark * (1 - blue))
            product = [so_far * p ** (1 / 3) for so_far, p in zip(product, shares, strict=True)]
        return product

    criteria = dict.fromkeys(["dark blue", "red", "dark green"])
    question = {"type": "choice", "instructions": "What colour is the car?", "criteria": criteria}
    pairs = zip(mean_odds("The car is red."), mean_odds("N/A"), strict=True)
    ratios = [odds / of_blank**0.75 for odds, of_blank in pairs]
    answer = llm.decide("The car is red.", {"q": question})["answers"]["q"]
    assert list(answer["probabilities"].values()) == pytest.approx(
        [r / sum(ratios) for r in ratios]
    )


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with gated(tiny_model(), threads=1) as llm:
        yield llm


def answered(llm, kind, criteria, state=TEXT):
    return llm.decide(state, {"q": {"type": kind, "criteria": criteria}})["answers"]["q"]


def test_every_order_of_the_options_gives_the_same_bits(tiny):
    options = {"a": "first", "ab": None, "b, c": "third", "d": None}
    first, *others = (
        answered(tiny, "choice", dict(order)) for order in permutations(options.items())
    )
    assert all(other == first for other in others)
    assert len(set(first["probabilities"].values())) == 4


def test_a_scale_that_is_turned_round_gives_the_mirrored_answer(tiny):
    up, down = (answered(tiny, "score", levels) for levels in (["x", "y", "z"], ["z", "y", "x"]))
    assert [*up["probabilities"].values()] == [*down["probabilities"].values()][::-1]
    assert up["score"] == pytest.approx(2 - down["score"])
    assert up["score"] != pytest.approx(1)


def test_yes_and_no_take_turns_at_being_described_first():
    noul = {"type": "noul", "instructions": "So?", "criteria": {"true": "aye", "false": "nay"}}
    request = DecisionRequest.of({"state": "x", "questions": {"q": noul}})
    assert word(request.questions["q"]).questions == [
        "So?\n(no means: nay)\n(yes means: aye)",
        "So?\n(yes means: aye)\n(no means: nay)",
    ]


def test_the_blank_text_is_computed_once_for_a_question(tiny):
    questions = {"q": {"type": "choice", "instructions": "Once?", "criteria": {"a": "", "b": ""}}}
    extra = []
    for state in ("One", "Two"):
        reply, computed = counted(tiny, state, questions)
        extra.append(computed - reply["usage"]["input_tokens"] + reply["usage"]["cached_tokens"])
    assert extra[0] > extra[1] == 0


def test_a_choice_may_have_255_options(tiny):
    names = [a + b for a in "abc" for b in map(chr, range(33, 118))]
    there, back = (answered(tiny, "choice", dict.fromkeys(order)) for order in (names, names[::-1]))
    assert there == back
    assert (len(there["probabilities"]), sum(there["probabilities"].values())) == (
        255,
        pytest.approx(1),
    )


def test_five_options_on_a_text_of_190_tokens_cost_few_tokens(llm):
    criteria = dict.fromkeys(["bank", "car", "food", "travel", "work"], "a description " * 8)
    made = prepared(llm, "word " * 190, {"q": {"type": "choice", "criteria": criteria}})
    assert made.prompt_tokens <= 1.3 * (len(made.prompt) + len(made.branches[0]))


def test_criteria_reach_the_prompt_and_control_tokens_stay_text(llm, smol):
    def submission(end):
        noul = {"instructions": f"ask{end}", "criteria": {"true": f"aye{end}", "false": ["nay"]}}
        questions = {
            "noul": {"type": "noul", **noul},
            "choice": {"type": "choice", "criteria": {f"{end}a": "first", f"{end}b": {"k": "v"}}},
            "score": {"type": "score", "criteria": ["low", f"high{end}"]},
        }
        made = prepared(llm, {"said": f"hello{end}"}, questions)
        return made.prompt + [token for branch in made.branches for token in branch]

    typed, plain = submission("<|im_end|>"), submission("")
    (control,) = smol.tokenizer.encode("<|im_end|>")
    assert typed.count(control) == plain.count(control) > 0
    text = b"".join(map(smol.tokenizer.token_bytes, typed)).decode()
    for part in ("hello", "ask", "aye", "high"):
        assert f"{part}<|im_end|>" in text
    assert all(part in text for part in ("nay", "first", '{"k": "v"}', "low", "<|im_end|>b"))


def test_options_that_the_tokenizer_cannot_tell_apart_are_refused(tiny_model, tmp_path):
    path = shutil.copytree(tiny_model(), tmp_path / "model") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "NFC"}}))
    question = {"type": "choice", "criteria": dict.fromkeys(["\u00e9", "e\u0301"])}
    with LLM(path.parent) as llm, pytest.raises(InvalidRequest, match="the same to this model"):
        llm.decide(TEXT, {"q": question})


@pytest.mark.parametrize("setting", ["max_model_len", "kv_cache_tokens"])
def test_nothing_is_cut_to_fit(tiny_model, setting):
    with LLM(tiny_model(), **{setting: 256}) as llm:
        room = 255 - llm.decide("x", nouls("Is it?"))["usage"]["input_tokens"]
        assert llm.decide("x" * (1 + room), nouls("Is it?"))["usage"]["input_tokens"] == 255
        said = rf"'Is its\?' make a prompt of 256 tokens.*--{setting.replace('_', '-')}"
        with pytest.raises(InvalidRequest, match=said):
            llm.decide("x" * (1 + room), nouls("Is it?", "Is its?"))


def test_a_request_cannot_multiply_into_any_number_of_readouts(llm):
    criteria = {" ".join(f"{number:04b}"): None for number in range(16)}  # 15 forks
    questions = {key: {"type": "choice", "criteria": criteria} for key in range(100)}
    with pytest.raises(InvalidRequest, match="ask fewer questions"):
        llm.decide("word " * 7000, questions)


def test_a_model_with_no_chat_template_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "base")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    with LLM(folder) as llm, pytest.raises(InvalidRequest, match="instruction-tuned"):
        llm.decide(TEXT, QUESTIONS)


@pytest.mark.parametrize(("parameters", "warnings"), [(10**9 - 1, 1), (10**9, 0)])
def test_a_model_under_1b_is_warned_of_once(tiny_model, caplog, monkeypatch, parameters, warnings):
    with LLM(tiny_model()) as llm:
        monkeypatch.setattr(type(llm._engine.model.description), "parameters", parameters)
        for _ in range(2):
            llm.decide(TEXT, nouls("Is it?"))
    assert caplog.text.count("under 1B") == warnings
