#!/usr/bin/env bash
# Installs the committed tree in each way that users do, and asks every install for an answer.
set -euo pipefail
bin=$PWD/.venv/bin
work=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server"; rm -rf "$work"' EXIT

git clone --quiet . "$work/clone"
cd "$work"
"$bin/python" -m build --outdir dist clone >build.log
"$bin/python" -m venv env

for source in ./clone dist/*.whl dist/*.tar.gz "git+file://$work/clone"; do
    env/bin/pip install --quiet "$source"
    port=$(env/bin/python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    env/bin/paceline serve HuggingFaceTB/SmolLM2-135M-Instruct --port "$port" 2>serve.log >&2 &
    server=$!
    curl --silent --fail --retry 60 --retry-delay 1 --retry-all-errors "127.0.0.1:$port/v1/completions" \
        -d '{"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}' >answer.json
    grep --quiet Paris answer.json
    kill "$server"
    wait "$server"
    server=
    env/bin/pip uninstall --quiet --yes paceline
    echo "$source serves"
done
