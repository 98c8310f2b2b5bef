import json
import shutil

from paceline import LLM, SamplingParams

OWN = {"temperature": 0.4, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.6}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
FIXED = {"seed": 1, "max_tokens": 60, "ignore_eos": True}


def test_what_a_request_leaves_out_comes_from_the_model(tiny_model, tmp_path, serve):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(OWN))
    served = serve(folder)
    with LLM(tiny_model()) as plain, LLM(folder) as opinionated:

        def answer(llm, **given):
            return llm.generate("Hi", SamplingParams(**FIXED, **given)).text

        assert answer(opinionated) == answer(plain, **OWN) != answer(plain)
        assert answer(opinionated, **NEUTRAL) == answer(plain)
        for name, value in NEUTRAL.items():
            expected = answer(plain, **OWN | {name: value})
            assert answer(opinionated, **{name: value}) == expected
            reply = served.http.post("/v1/completions", json={"prompt": "Hi", name: value, **FIXED})
            assert reply.json()["choices"][0]["text"] == expected
