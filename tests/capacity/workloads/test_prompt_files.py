import pytest

from paceline import PacelineError
from paceline.capacity.workloads.prompt_files import read_prompts

PROMPTS = ("Why, exactly?", "Tell a story")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "Why, exactly?\r\n\r\nTell a story\r\n"),
        ("p.csv", 'prompt\n"Why, exactly?"\nTell a story\n'),
        ("p.csv", "My prompts\n\nid;Prompt\n1;Why, exactly?\n2;Tell a story\n"),
        ("p.json", '["Why, exactly?", "Tell a story"]'),
        (
            "p.json",
            '[{"conversations": [{"from": "system", "value": "Be kind"}, '
            '{"from": "human", "value": "Why, exactly?"}, {"from": "gpt", "value": "Because"}]}, '
            '{"conversations": []}, '
            '{"conversation": [{"role": "user", "content": "Tell a story"}]}]',
        ),
        (
            "p.jsonl",
            '{"prompt": "Why, exactly?"}\n'
            '{"body": {"messages": [{"content": [{"text": "Tell a story"}]}]}}\n',
        ),
    ],
)
def test_prompts_are_read_in_each_form(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-16")
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "\n", "has no prompts"),
        ("p.csv", "a,b\n1,2\n", "no column called prompt"),
        ("p.csv", "prompt\nWhy, exactly?\n", "line 2, column prompt: put quotes"),
        ("p.jsonl", '{"prompt": "a"}\n{"id": 1}\n', "line 2: expected a prompt"),
    ],
)
def test_a_file_without_prompts_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(PacelineError, match=message):
        read_prompts(tmp_path / name)
