"""Describes a GGUF model on the hub from the headers of its files, before they are downloaded."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from paceline.errors import PacelineError
from paceline.models.description import ModelDescription
from paceline.models.gguf.contents import join
from paceline.models.gguf.header import MAX_HEADER_BYTES, BadHeader, Header, read_header
from paceline.models.gguf.source import read_weights


def describe_remote(model: str, repository: str, commit: str, names: list[str]) -> ModelDescription:
    headers = [_header(repository, commit, name) for name in names]
    # Rope's divisors lie among the weights, and change neither the size nor what is supported.
    contents = replace(join(headers, [*map(Path, names)]), read=lambda t: np.ones(t.shape))
    return read_weights(contents, model)[0]


def _header(repository: str, commit: str, name: str) -> Header:
    url = hf_hub_url(repository, name, revision=commit)
    size_bytes = get_hf_file_metadata(url).size or 0
    asking = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES - 1}"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream(
        "GET", url, headers=asking, timeout=timeout, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        pieces = response.iter_bytes()  # the connection is closed where the header ends
        try:
            return read_header(Path(name), lambda _: next(pieces, b""), size_bytes)
        except BadHeader as fault:
            raise PacelineError(f"{name} in {repository} {fault}") from None
