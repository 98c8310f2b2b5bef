"""Answers a question over Markdown files from one server: embed, retrieve, rerank, answer.

    paceline serve HuggingFaceTB/SmolLM2-1.7B-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/ask_the_docs.py "What status does a request get when the queue is full?"

No request names a model, so each goes to the first one that can do its task.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
PASSAGE_CHARACTERS = 300  # short, since one vector has to stand for all of a passage
TEXTS_IN_A_REQUEST = 256
RETRIEVED = 20  # by their vectors, which is quick and rough
KEPT = 3  # of those, by the reranker, which reads the question and the passage together


def passages(path: Path) -> Iterator[str]:
    """Runs of whole lines within a paragraph, each after its file's name and its heading."""
    heading, text = "", ""
    for line in [*path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), ""]:
        if text and (not line.strip() or len(text + line) > PASSAGE_CHARACTERS):
            yield f"{path.name}, {heading}:{text}"
            text = ""
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif line.strip():
            text += " " + line


def post(url: str, **body: Any) -> Any:
    key = os.environ.get("PACELINE_API_KEY", "none")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        with urlopen(Request(url, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)
    except HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
    except URLError as error:
        sys.exit(f"cannot reach {url}: {error.reason}")


def embed(server: str, texts: list[str], prompt_name: str) -> np.ndarray:
    rows = []
    for start in range(0, len(texts), TEXTS_IN_A_REQUEST):
        some = texts[start : start + TEXTS_IN_A_REQUEST]
        reply = post(f"{server}/v1/embeddings", input=some, prompt_name=prompt_name, truncate=True)
        rows += [each["embedding"] for each in reply["data"]]
    vectors = np.array(rows)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("question")
    parser.add_argument("files", nargs="*", type=Path, help="by default, Paceline's manual")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    given = parser.parse_args()
    question, server = given.question, given.url

    texts = [text for path in given.files or sorted(DOCS.glob("*.md")) for text in passages(path)]
    cosines = embed(server, texts, "document") @ embed(server, [question], "query")[0]
    retrieved = [texts[at] for at in np.argsort(-cosines)[:RETRIEVED]]

    ranking = post(
        f"{server}/v1/rerank", query=question, documents=retrieved, top_n=KEPT, truncate=True
    )
    best = {retrieved[each["index"]]: each["relevance_score"] for each in ranking["results"]}

    context = "\n\n".join(best)
    content = f"{context}\n\nFrom the passages above, answer in one sentence: {question}"
    messages = [{"role": "user", "content": content}]
    reply = post(f"{server}/v1/chat/completions", messages=messages, temperature=0, max_tokens=80)
    print(reply["choices"][0]["message"]["content"], "\nSources:", sep="\n")
    for text, score in best.items():
        print(f"{score:.2f}  {text}")


if __name__ == "__main__":
    main()
