"""A GGUF file serves wherever a folder does."""

import hashlib
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from paceline import LLM, SamplingParams
from paceline.engine.launch import summary
from paceline.engine.starting_cost import profile_key
from paceline.models import load_model
from tests.models.gguf.writing import converted

CHAT = [{"role": "user", "content": "Hi"}]


def answer(model, **options):
    with LLM(model, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=6, logprobs=2, regex="[a-z]+")
        return llm.chat(CHAT, params).choices


def test_one_file_its_parts_and_its_folder_answer_as_the_checkpoint(file, tmp_path, folder, edit):
    edit(folder / "config.json", eos_token_id=[0, 2])  # <|endoftext|> ends a GGUF file's answers
    expected = answer(folder)
    (tmp_path / "mmproj-F16.gguf").write_text("no model")
    first = file.write(tmp_path / "split.gguf", tensors_per_part=8)
    assert first.name == "split-00001-of-00003.gguf"
    for model in (first, tmp_path / "split-00002-of-00003.gguf", tmp_path):
        assert answer(model) == expected
    assert answer(file.write(tmp_path / "sha256-0123")) == expected  # as Ollama names it


def test_parts_that_are_missing_or_renamed(file, tmp_path, refusal):
    first = file.write(tmp_path / "split.gguf", tensors_per_part=8)
    assert "says that it is part 1 of 3; keep all" in refusal(
        shutil.copy(first, tmp_path / "a.gguf")
    )
    assert "several GGUF files; give one of a.gguf, split-00001" in refusal(tmp_path)
    (tmp_path / "split-00003-of-00003.gguf").unlink()
    assert "split-00003-of-00003.gguf is missing" in refusal(first)
    assert "the limit is 256" in refusal(first.rename(tmp_path / "b-00001-of-99999.gguf"))


def test_neighbours_keep_their_own_packed_weights(file, tmp_path):
    paths = [
        file.write(tmp_path / f"{kind}.gguf", lambda _, k=kind: k) for kind in ("Q4_0", "Q8_0")
    ]
    folders = [load_model(path).identity.cache_folder() for path in paths]
    assert folders[0] != folders[1]
    assert all(folder.exists() for folder in folders)


def test_a_job_resumes_on_a_copy_but_not_with_another_template(file, path, tmp_path):
    file.metadata["general.description"] = "x" * 2**20  # so that the samples are far apart
    file.metadata["tokenizer.chat_template"] = "one"
    digests = load_model(file.write(path)).identity.job_digests
    assert load_model(shutil.copy(path, tmp_path / "copy.gguf")).identity.job_digests == digests
    file.metadata["tokenizer.chat_template"] = "two"
    assert load_model(file.write(path)).identity.job_digests != digests


def test_a_server(file, path, serve):
    sha256 = hashlib.sha256(file.write(path, lambda name: "Q4_0").read_bytes()).hexdigest()
    http = serve(path).http
    path.unlink()
    assert http.get("/health").json()["model_files"] == {"tiny.gguf": sha256}
    reply = http.post("/v1/chat/completions", json={"messages": CHAT, "max_tokens": 3}).json()
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == (str(path), 21)


@pytest.mark.parametrize(
    "command",
    ["batch in.json -o out.jsonl", "decide in.csv -o out.csv --column a --question Urgent?"],
)
def test_a_job(file, path, command):
    (path.parent / "in.json").write_text(json.dumps([{"messages": CHAT, "max_tokens": 2}]))
    (path.parent / "in.csv").write_text("a\nHello\n")
    model = file.write(path, lambda name: "Q4_0").name
    program = [sys.executable, "-m", "paceline.cli.main", *command.split(), "--model", model]
    assert "1 answered" in subprocess.check_output(program, cwd=path.parent, text=True)


def test_other_models_launch_without_the_gguf_library(tiny_model):
    script = "import sys, paceline; paceline.LLM(sys.argv[1]).close(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny_model()], text=True)
    assert "gguf" not in modules.split()


def test_start_up_says_what_a_type_without_a_kernel_costs(tiny_model, path):
    file = converted(tiny_model(hidden_size=256, intermediate_size=8192, num_hidden_layers=1))
    lines = {}
    for kind in ("Q4_0", "Q4_1"):
        with LLM(file.write(path, lambda name, k=kind: k if "ffn" in name else "Q8_0")) as llm:
            lines[kind] = " ".join(summary(llm._engine))
    assert "and weights as stored (Q4_0, Q8_0). The batch has" in lines["Q4_0"]
    assert "Weights in Q4_1 are widened, because they have no kernel" in lines["Q4_1"]
    assert "takes 7 MiB of memory, and 4 MiB on the disk" in lines["Q4_1"]


def test_each_quantization_has_a_profile_of_its_own(file, path, tiny_model):
    def key(model):
        runner = SimpleNamespace(device="cpu", instruction_set="any")
        return profile_key(
            load_model(model), SimpleNamespace(quantization="int8", threads=1), runner
        )

    keys = [key(file.write(path, lambda name, k=kind: k)) for kind in ("BF16", "Q4_0", "Q8_0")]
    assert len(set(keys)) == 3
    assert keys[0] == key(tiny_model())
