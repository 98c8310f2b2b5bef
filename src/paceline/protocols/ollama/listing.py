"""What Ollama's clients are told of the served models. None of it loads one."""

from collections.abc import Iterable
from importlib import metadata

from paceline.engine.engine import Engine
from paceline.protocols.ollama import shapes

# Clients choose features by Ollama's version. This one has thoughts, logprobs and /v1/responses.
_OLLAMA_VERSION = "0.14.0"
_NEVER = "2262-01-01T00:00:00Z"  # about the latest that 64 bits of nanoseconds can hold
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}


def version() -> shapes.Version:
    return {"version": _OLLAMA_VERSION, "paceline": metadata.version("paceline")}


def tags(engines: Iterable[Engine], started: str) -> shapes.Tags:
    return {
        "models": [
            {
                **_tag(engine, sum(it.size_bytes for it in {*engine.model.checkpoint.values()})),
                "modified_at": started,
                "capabilities": _capabilities(engine),
            }
            for engine in engines
        ]
    }


def loaded(engines: Iterable[Engine]) -> shapes.LoadedTags:
    return {
        "models": [
            {
                **_tag(engine, engine.memory_bytes),
                "expires_at": _NEVER,
                "size_vram": engine.memory_bytes if engine.device == "cuda" else 0,
                "context_length": engine.max_model_len,
            }
            for engine in engines
            if engine.is_loaded
        ]
    }


def show(engine: Engine, started: str) -> shapes.ShownModel:
    model, details = engine.model, _details(engine)
    family, defaults = details["family"], model.sampling_defaults.items()
    return {
        "modified_at": started,
        "template": model.tokenizer.template.sources.get("default", ""),
        "parameters": "\n".join(f"{_OPTION_NAMES.get(k, k)} {value:g}" for k, value in defaults),
        "details": details,
        "model_info": {
            "general.architecture": family,
            "general.basename": engine.name,
            "general.parameter_count": model.description.parameters,
            f"{family}.context_length": engine.max_model_len,
            f"{family}.embedding_length": model.description.hidden_size,
        },
        "capabilities": _capabilities(engine),
    }


def _tag(engine: Engine, size_bytes: int) -> shapes.Tag:
    return {
        "name": engine.name,
        "model": engine.name,
        "digest": engine.model.identity.job_digests[engine.config.quantization],
        "size": size_bytes,
        "details": _details(engine),
    }


def _details(engine: Engine) -> shapes.ModelDetails:
    model = engine.model
    count = model.description.parameters
    is_folder = model.identity.weight_files[0].suffix == ".safetensors"
    return {
        "parent_model": "",
        "format": "safetensors" if is_folder else "gguf",
        "family": model.description.family,
        "families": [model.description.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": engine.config.quantization,
    }


def _capabilities(engine: Engine) -> list[str]:
    if engine.model.task != "generate":
        return ["embedding" if engine.model.task == "embed" else "rerank"]
    chats = bool(engine.model.tokenizer.template.sources)
    thinks = engine.chat.traits.expects_a_thought
    return ["completion", *["tools"] * chats, *["thinking"] * thinks]
