"""Inputs for jobs, and ways to compare what comes of them."""

import json
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"
QUESTIONS = {"angry": {"type": "noul", "instructions": "Is the writer angry?"}}


def jsonl(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def sampled_rows(count, tokens=12):
    """Unseeded and sampled, so two runs agree only if each row's seed is derived from it."""
    return [
        {
            "custom_id": f"id-{n}",
            "method": "POST",
            "url": "/v1/completions",
            "body": {"prompt": f"{n * 7 % 10} said", "max_tokens": tokens, "ignore_eos": True},
        }
        for n in range(count)
    ]


def answers(text):
    """Each line's id and answer, in order, less whatever differs from run to run."""
    bodies = [(row["custom_id"], row["response"]["body"]) for row in parsed(text)]
    return [(id, body.get("choices") or body.get("answers") or body) for id, body in bodies]
