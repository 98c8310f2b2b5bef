"""What sentence-transformers adds to a model's folder: how texts go in, and how vectors come out.

`modules.json` lists a pipeline. The transformer comes first, and each other module has a folder.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.config import Config
from paceline.models.description import Activation, Dense, ModelDescription, Pooling, Weight
from paceline.models.families import describe
from paceline.models.families.llama import bias_of

_PIPELINE = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?)?")
_OLDER_MODE_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "exact_gelu",
}
_ON_THE_POOLED_VECTOR = dict.fromkeys(
    ("module_input_name", "module_output_name"), ("sentence_embedding",)
)


class _Module(NamedTuple):
    kind: str
    folder: str


def module_files(folder: Path) -> list[str]:
    """The files in the modules' own folders that the model needs."""
    needs = {"Pooling": [files.CONFIG], "Dense": [files.CONFIG, files.WEIGHTS]}
    modules = _read_modules(folder)
    return [f"{each.folder}/{name}" for each in modules for name in needs.get(each.kind, [])]


def read_description(folder: Path, model: str) -> ModelDescription:
    """Describe the model whose configs are in `folder`, or say which key stands in the way."""
    modules = _read_modules(folder)
    kinds = [module.kind for module in modules]
    values = files.read_json(folder / files.CONFIG)
    with _blaming(files.CONFIG, model):
        description = describe(values, pools="Pooling" in kinds)
    if not (pooling := description.pooling):
        return description
    if kinds and not _PIPELINE.fullmatch(" ".join(kinds)):
        raise PacelineError(
            f"cannot run {model}: {files.MODULES} lists {', '.join(kinds)}, and only a "
            "Transformer, Pooling, any Dense and Normalize, in that order, are supported"
        )
    if "Pooling" in kinds:
        pooling = _pipeline(description, modules, folder, model)
    elif pooling.task == "rerank":
        pooling = _with_score_activation(pooling, folder, model)
    with _reading(folder, files.TOKENIZER_CONFIG, model) as tokenizer:
        tokens = tokenizer.count("model_max_length", description.context_tokens)
    with _reading(folder, files.TRANSFORMER_MODULE, model) as config:
        if "message" in config.section("modality_config"):
            raise config.error(
                "modality_config", "asks for a chat template; only text is supported"
            )
        tokens = min(description.context_tokens, config.count("max_seq_length", tokens))
        pooling = replace(pooling, lower_case=config.flag("do_lower_case"))
    with _reading(folder, files.PIPELINE_CONFIG, model) as config:
        prompts = config.texts("prompts")
        default = prompts.get(config.one_of("default_prompt_name", (*prompts, None)), "")
    pooling = replace(pooling, prompts=prompts, default_prompt=default)
    return replace(description, context_tokens=tokens, pooling=pooling)


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / files.MODULES
    if not path.exists():
        return []
    modules = []
    for entry in files.read_json_list(path):
        kind, own = (
            entry.get(key) if isinstance(entry, dict) else None for key in ("type", "path")
        )
        # The list comes from a stranger, and must not send us outside the model's folder.
        if not (isinstance(kind, str) and isinstance(own, str) and re.fullmatch(r"[\w-]*", own)):
            raise PacelineError(
                f"each module in {path} needs a type, and a folder beside that file"
            )
        is_standard = kind.startswith("sentence_transformers.")
        modules.append(_Module(kind.rpartition(".")[2] if is_standard else kind, own))
    return modules


def _pipeline(
    description: ModelDescription, modules: list[_Module], folder: Path, model: str
) -> Pooling:
    size, dense = description.hidden_size, []
    for kind, own in modules[2:]:
        with _reading(folder, f"{own}/{files.CONFIG}", model, optional=kind != "Dense") as config:
            config.refuse_other_than({**_ON_THE_POOLED_VECTOR, "use_residual": (False,)})
            if kind == "Dense":
                weight = Weight(f"{own}/linear.weight", (config.count("out_features"), size))
                bias = bias_of(weight) if config.flag("bias", True) else None
                dense.append(
                    Dense(weight, bias, _activation(config, "activation_function", "tanh"))
                )
                size = dense[-1].size
    with _reading(folder, f"{modules[1].folder}/{files.CONFIG}", model, optional=False) as config:
        older = [mode for key, mode in _OLDER_MODE_KEYS.items() if config.flag(key)] or ["mean"]
        # A decoder computes a text in chunks and caches its start, so only the end is at hand.
        modes = ("cls", "mean", "max", "lasttoken") if description.encoder else ("lasttoken",)
        mode = config.one_of("pooling_mode", modes, default=" and ".join(older))
        include_prompt = config.flag("include_prompt", True)
    return Pooling("embed", mode, tuple(dense), modules[-1].kind == "Normalize", include_prompt)


def _with_score_activation(pooling: Pooling, folder: Path, model: str) -> Pooling:
    """Each version of sentence-transformers has kept it somewhere else, and the latest wins."""
    inner, score = pooling.dense
    with _reading(folder, files.CONFIG, model) as config:
        activation = _activation(config, "sbert_ce_default_activation_function", score.activation)
        activation = _activation(
            config.section("sentence_transformers"), "activation_fn", activation
        )
    with _reading(folder, files.PIPELINE_CONFIG, model) as config:
        activation = _activation(config, "activation_fn", activation)
    return replace(pooling, dense=(inner, replace(score, activation=activation)))


def _activation(config: Config, key: str, default: Activation) -> Activation:
    return _ACTIVATIONS[config.one_of(key, tuple(_ACTIVATIONS))] if key in config else default


@contextmanager
def _reading(folder: Path, name: str, model: str, optional: bool = True) -> Iterator[Config]:
    values = files.read_json(folder / name, optional=optional)
    with _blaming(name, model):
        yield Config(values)


@contextmanager
def _blaming(name: str, model: str) -> Iterator[None]:
    try:
        yield
    except PacelineError as error:
        raise PacelineError(f"cannot run {model}: in {name}, {error}") from None
