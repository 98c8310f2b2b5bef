#!/usr/bin/env bash
# Runs the server at both ends of what pyproject.toml allows: every floor on the Python of .venv,
# and the newest of everything on the Python that the first argument names.
set -euo pipefail
newest_python=$1
work=$PWD/build/versions
uv=.venv/bin/uv
tests=(tests/test_stack.py tests/server/http/test_connection.py)

export HF_HUB_DISABLE_PROGRESS_BARS=1
mkdir -p "$work"
# Neither end has PyTorch, so the tests' model is made here.
.venv/bin/python - "$work" <<'END'
import sys, tomllib
from pathlib import Path
from tests.conftest import save_tiny_tokenizer, save_tiny_weights

work, project = Path(sys.argv[1]), tomllib.loads(Path("pyproject.toml").read_text())
ranges = project["build-system"]["requires"] + project["project"]["dependencies"]
(work / "floors.txt").write_text("".join(f"{each.replace('>=', '==', 1)}\n" for each in ranges))
save_tiny_weights(work / "model")
save_tiny_tokenizer(work / "model")
END

# Both builds use one folder, so the kernels are compiled once, and only their bindings twice.
test_on() {
    local env=$work/$1 python=$2
    shift 2
    $uv venv --quiet --clear --python "$python" "$env"
    $uv pip install --quiet --python "$env" --reinstall-package paceline \
        --config-settings-package "paceline:build-dir=$work/cmake" "$@" \
        . httpx psutil pytest pytest-timeout
    "$env/bin/python" --version
    $uv pip freeze --quiet --python "$env" | grep -E '^(fastapi|starlette|uvicorn)=='
    "$env/bin/pytest" --quiet --tiny-model "$work/model" "${tests[@]}"
}

test_on lowest .venv/bin/python --constraints "$work/floors.txt" --build-constraints "$work/floors.txt"
test_on newest "$newest_python"
