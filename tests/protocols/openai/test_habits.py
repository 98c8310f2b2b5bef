"""Requests that have one sensible meaning are served with it."""

import shutil

import pytest
import tokenizers

HI = [{"role": "user", "content": "hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "one, two,"}]


@pytest.fixture
def ask(tiny):
    def ask(route="chat/completions", **body):
        given = {"prompt": "hi"} if route == "completions" else {"messages": HI}
        reply = tiny.http.post(f"/v1/{route}", json=given | {"max_tokens": 12, "seed": 5} | body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    return ask


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
class TestOnBothRoutes:
    def test_a_seed_of_minus_one_is_a_random_one(self, ask, route):
        first, second = (ask(route, seed=-1, ignore_eos=True)["choices"] for _ in range(2))
        assert first != second

    @pytest.mark.parametrize("key", ["max_tokens", "n_predict"])
    def test_a_limit_of_minus_one_is_none(self, ask, route, key):
        reply = ask(route, **{"max_tokens": None, key: -1}, min_tokens=20, logit_bias={"2": 100})
        assert reply["usage"]["completion_tokens"] == 21

    def test_a_hint_changes_nothing(self, ask, route):
        hints = {"store": True, "verbosity": "low", "reasoning_effort": "medium", "priority": 3}
        hints["prediction"] = {"type": "content", "content": "hello"}
        assert ask(route, **hints)["choices"] == ask(route)["choices"]

    def test_repeat_penalty_is_the_repetition_penalty(self, ask, route):
        def choices(**penalty):
            return ask(route, temperature=0, **penalty)["choices"]

        assert choices(repeat_penalty=0.1) == choices(repetition_penalty=0.1) != choices()


def test_the_assistants_message_is_continued_only_when_that_is_asked_for(ask, tiny):
    turn = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\none, two,"
    how = {"continue_final_message": True, "add_generation_prompt": False}
    for options, prompt in ((how, turn), ({}, f"{turn}<|im_end|>\n<|im_start|>assistant\n")):
        (choice,) = ask(messages=BEGUN, **options)["choices"]
        assert (
            choice["message"]["content"] == ask("completions", prompt=prompt)["choices"][0]["text"]
        )
        counted = tiny.http.post("/tokenize", json={"messages": BEGUN, **options}).json()
        assert counted["tokens"] == tiny.engine.model.tokenizer.encode(prompt)


def test_add_special_tokens_is_honoured(serve, tiny_model, tmp_path):
    path = shutil.copytree(tiny_model(), tmp_path / "model") / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = start
    tokenizer.save(str(path))
    server = serve(path.parent, threads=1)
    for prompt, without, with_start in (("hi", 2, 3), (["hi", "ho"], 4, 6)):
        for add, tokens in ((False, without), (True, with_start)):
            reply = server.complete(prompt, max_tokens=1, add_special_tokens=add)
            assert reply.json()["usage"]["prompt_tokens"] == tokens
