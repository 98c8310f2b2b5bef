"""What evaluation and load tools ask for."""

import random

import pytest

from tests.serving import events

END = 2
PROMPT = random.Random(0).choices(range(3, 259), k=70)


def choices(server, prompt, **body):
    reply = server.complete(prompt, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def test_prompt_logprobs_match_transformers_though_the_prompt_is_cached(tiny, tool_model):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tool_model)(torch.tensor([PROMPT])).logits
    expected = logits[0].log_softmax(-1)
    tiny.complete(PROMPT, max_tokens=1)
    create = tiny.openai.completions.create
    reply = create(model="lab", prompt=PROMPT, echo=True, logprobs=1, max_tokens=1, temperature=0)
    columns = reply.choices[0].logprobs
    first, *scores, answer = columns.token_logprobs
    assert (first, columns.top_logprobs[0]) == (None, None)
    assert scores == pytest.approx(expected[range(69), PROMPT[1:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in columns.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
    assert answer == best[-1]
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


def test_an_echo_gives_the_prompt_as_it_was_sent_and_where_each_token_starts(server):
    prompt = "<|im_start|>Tea 🫖 is"
    (plain,) = choices(server, prompt, max_tokens=3, logprobs=0)
    (whole,) = choices(server, prompt, max_tokens=3, logprobs=0, echo=True)
    assert whole["text"] == prompt + plain["text"]
    columns = whole["logprobs"]
    assert columns["token_logprobs"][-3:] == plain["logprobs"]["token_logprobs"]
    for token, offset in zip(columns["tokens"], columns["text_offset"], strict=True):
        assert whole["text"].startswith(token, offset) or "\\x" in token
    assert columns["text_offset"][-3] == len(prompt)

    stream = server.complete(prompt, max_tokens=3, logprobs=0, echo=True, stream=True)
    parts = [chunk["choices"][0] for chunk in events(stream.text)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert {key: [x for part in parts for x in part["logprobs"][key]] for key in columns} == columns


def test_an_echo_with_no_answer_only_scores(tiny):
    prompt = [1, *tiny.engine.model.tokenizer.encode("abc")]
    reply = tiny.complete(prompt, max_tokens=0, echo=True, logprobs=0).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("<|im_start|>abc", "length")
    assert choice["logprobs"]["tokens"] == ["<|im_start|>", "a", "b", "c"]
    assert reply["usage"]["completion_tokens"] == 0
    assert choices(tiny, "abc", max_tokens=0, echo=True)[0]["logprobs"] is None


@pytest.mark.parametrize("echo", [False, True])
def test_each_prompt_of_a_list_gets_the_choices_that_it_gets_alone(tiny, echo):
    prompts = ["a", PROMPT, "something else", PROMPT[:40]]
    body = {"n": 2, "seed": 5, "temperature": 1, "max_tokens": 4, "logprobs": 1, "echo": echo}
    alone = [choice for prompt in prompts for choice in choices(tiny, prompt, **body)]
    reply = tiny.complete(prompts, **body).json()
    assert reply["choices"] == [choice | {"index": at} for at, choice in enumerate(alone)]
    assert reply["usage"]["prompt_tokens"] == 1 + 70 + 14 + 40
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (0 if echo else 64 + 32)

    texts = [""] * len(alone)
    for chunk in events(tiny.complete(prompts, **body, stream=True).text):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == [choice["text"] for choice in alone]


def test_a_long_prompt_does_not_shorten_its_neighbours_answers(tiny):
    both = choices(tiny, [[5] * 2046, [5]], max_tokens=6, logprobs=0, ignore_eos=True)
    assert [len(choice["logprobs"]["tokens"]) for choice in both] == [2, 6]


def test_nothing_ends_an_answer_before_min_tokens(tiny, favour):
    def answer(**body):
        reply = tiny.complete("hi", min_tokens=3, **body).json()
        (choice,) = reply["choices"]
        assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 4)
        return choice["text"]

    (x,) = map(int, favour("x", 0))
    assert answer(logit_bias={END: 100} | favour("y", 50)) == "yyy"
    assert answer(logit_bias={x: 100} | favour("y", 50), stop_token_ids=[x]) == "yyy"
    assert answer(logit_bias={x: 100}, stop="x") == "xxx"


def test_a_stop_is_kept_only_when_that_is_asked_for(server, smol):
    def text(**body):
        (choice,) = choices(server, "one, two, three, four,", **body)
        assert choice["finish_reason"] == "stop"
        return choice["text"]

    six = smol.tokenizer.encode(" six")
    assert text(stop_token_ids=six, ignore_eos=True) == " five,"
    assert text(stop_token_ids=six, include_stop_str_in_output=True) == " five, six"
    assert text(stop="ve, s", include_stop_str_in_output=True) == " five, s"


def test_running_usage_is_in_every_chunk_and_needs_include_usage(tiny):
    def usages(**stream_options):
        body = {"n": 2, "max_tokens": 2, "ignore_eos": True, "stream_options": stream_options}
        return [c.get("usage") for c in events(tiny.complete("abc", stream=True, **body).text)]

    running = usages(include_usage=True, continuous_usage_stats=True)
    assert [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in running] == [
        (3, count) for count in (1, 2, 3, 4, 4)
    ]
    assert usages(continuous_usage_stats=True) == [None] * 4
