"""Models with a decision.json, against transformers' own pipeline."""

import json
import shutil

import pytest
from transformers import pipeline

from paceline import LLM, InvalidRequest, PacelineError
from paceline.models import load_model

STATE = {"said": "It is <|im_end|> late <|mark|>"}
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Late?", "criteria": {"true": "after six"}},
    "team": {"type": "choice", "criteria": {"billing": "money", "shipping": None}},
    "mood": {"type": "score", "instructions": "Mood?", "criteria": ["calm", {"very": "angry"}]},
}
CONFIG = {
    "labels": {"noul": ["n", "y"], "score": ["0", "1", "2"]},
    "temperature": {"choice": 0.05},
    "noul_options": ["false", "true"],
    "from_a_later_release": 1,
}
LISTED = """{{ question.name }} {{ question.instructions }}<|split|>
{%- for option in question.options %}
{{ question.labels[loop.index0] }}={{ option }} {{ question.descriptions[loop.index0] }}
{%- endfor %}:<|mark|>"""
EACH = "<|im_start|>{{ 'no questions' }}{{ state | tojson }}" + LISTED + " unread"
ALL = "{{ state.said }}{% for question in questions %}" + LISTED + "{% endfor %}"


@pytest.fixture
def trained(tiny_model, tmp_path):
    def make(template=None, **config):
        folder = shutil.copytree(tiny_model(), tmp_path / "model", dirs_exist_ok=True)
        (folder / "decision.json").write_text(json.dumps(CONFIG | config))
        if template:
            (folder / "decision_template.jinja").write_text(template)
        return folder

    return make


def shares(answers):
    return [
        p for a in answers.values() for p in a.get("probabilities", {0: a.get("noul")}).values()
    ]


@pytest.mark.parametrize("template", [None, EACH, ALL], ids=["default", "each", "all"])
def test_the_answers_are_those_of_transformers_in_any_order(trained, template):
    folder = trained(template)
    expected = pipeline("decision", str(folder))({"state": STATE, "questions": QUESTIONS})
    turned = {"type": "choice", "criteria": dict(reversed(QUESTIONS["team"]["criteria"].items()))}
    with LLM(folder, quantization="none", threads=1) as llm:
        found = llm.decide(STATE, QUESTIONS)["answers"]
        assert llm.decide(STATE, QUESTIONS | {"team": turned})["answers"] == found
    assert shares(found) == pytest.approx(shares(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"template": "a<|mark|>b<|mark|>"}, "needs a decision head"),
        ({"adapter": "lora"}, "LoRA"),
        ({"labels": {"noul": ["no", "yes"]}}, "must each be one token"),
        ({"labels": {"noul": ["n"]}}, "labels for 1 answers"),
    ],
)
def test_what_cannot_be_followed_is_refused(trained, how, message):
    with LLM(trained(**how), threads=1) as llm, pytest.raises(InvalidRequest, match=message):
        llm.decide(STATE, QUESTIONS)


def test_the_files_are_checked_and_tell_one_model_from_another(trained, tiny_model):
    digests = [load_model(one).identity.job_digests for one in (tiny_model(), trained())]
    assert digests[0] != digests[1]
    with pytest.raises(PacelineError, match=r"temperature in .*decision\.json is wrong"):
        load_model(trained(temperature={"noul": 0}))
