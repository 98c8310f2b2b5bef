"""The type of each setting. `settings` says why they are in a module of their own."""

import os
import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    StringConstraints,
)

from paceline import config
from paceline.constraints import ANY_CASE, AS_TEXT, INT32_MAX, broken_rule
from paceline.records import BLOCK_TOKENS

_LAST_PORT = 65535


def _no_gpu_number(device: str) -> str:
    if device.startswith("cuda:"):
        raise broken_rule("must be auto, cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs")
    return device


def _split_origins(value: object) -> list[str]:
    """From a list or from text with commas, spelled as a browser sends them."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    origins = [part.strip().lower().removesuffix("/") for part in text.split(",")]
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", one) for one in origins]


def _has_a_port(address: str) -> str:
    if address != "auto" and int(address.rpartition(":")[2]) > _LAST_PORT:
        raise ValueError
    return address


def _folder(value: object) -> str:
    """Not a `Text`, which refuses a file name that is not UTF-8."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip():
        raise broken_rule("must be text that is not empty")
    return path.strip()


def _has_a_unit(size_bytes: int) -> int:
    """Nobody means 4 bytes by `--max-memory 4`."""
    if size_bytes < 2**20:
        raise ValueError
    return int(size_bytes)


Switch = Annotated[bool, AS_TEXT]
Text = Annotated[
    str,
    StringConstraints(strict=True, strip_whitespace=True, min_length=1),
    Field(description="text that is not empty"),
]
Folder = Annotated[str, PlainValidator(_folder)]
Port = Annotated[int, Field(ge=0, le=_LAST_PORT), AS_TEXT]
Workers = Annotated[int, Field(ge=1, le=1024), AS_TEXT]
Device = Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_no_gpu_number), ANY_CASE]
Origins = Annotated[
    tuple[Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+)$")], ...],
    Field(description="* or origins with no path, such as http://localhost:3000"),
    BeforeValidator(_split_origins),
]
RayAddress = Annotated[
    Text,
    Field(pattern=r"^(auto|([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5})$"),
    Field(description="auto, or the head node's HOST:PORT, such as 10.0.0.5:6379"),
    AfterValidator(_has_a_port),
]
LogFormat = Annotated[Literal["text", "json"], ANY_CASE]
Quantization = Annotated[config.Quantization, ANY_CASE]
Policy = Annotated[config.PolicyName, ANY_CASE]
Preset = Annotated[config.Preset, ANY_CASE]
CacheTokens = Annotated[int, Field(ge=BLOCK_TOKENS, le=INT32_MAX), AS_TEXT]
ContextTokens = Annotated[int, Field(ge=2, le=INT32_MAX), AS_TEXT]
Size = Annotated[
    ByteSize,
    AfterValidator(_has_a_unit),
    Field(description="a size with its unit, such as 4GiB or 1500MB"),
    AS_TEXT,
]
Ratio = Annotated[float, Field(ge=0, allow_inf_nan=False), AS_TEXT]
