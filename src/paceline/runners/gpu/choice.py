"""Decides between the CPU and the GPU. PyTorch is imported only if there may be a GPU to use."""

import logging
import os
from importlib.util import find_spec
from typing import Literal

from paceline.errors import PacelineError
from paceline.models import ModelDescription
from paceline.runners.gpu.support import missing_block
from paceline.settings import Settings

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second under WSL
_MIN_CAPABILITY = (8, 0)  # Ampere, the first to compute in bfloat16

_log = logging.getLogger(__name__)


def choose_device(
    settings: Settings, model: ModelDescription | None = None, *, quiet: bool = False
) -> Literal["cpu", "cuda"]:
    """What `--device` comes to. Where `auto` passes over a GPU, it says why."""
    if settings.device == "cpu":
        return "cpu"
    obstacle = _obstacle(settings, model)
    if obstacle is None:
        return "cuda"
    if settings.device == "cuda":
        raise PacelineError(f"cannot use --device cuda: {obstacle}, or give --device cpu")
    if _is_gpu_visible() and not quiet:
        _log.info("Running on the CPU: %s.", obstacle)
    return "cpu"


def _obstacle(settings: Settings, model: ModelDescription | None) -> str | None:
    if not _is_gpu_visible():
        return "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if settings.quantization not in (None, "none"):
        return f"--quantization {settings.quantization} is for the CPU; leave it out to use the GPU"
    if settings.draft_model:
        return "--draft-model is for the CPU; leave it out to use the GPU"
    if model and (missing := missing_block(model)):
        return f"{missing}; choose another model for the GPU"
    return _software_obstacle()


def _is_gpu_visible() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, _DRIVER_FILES))


def _software_obstacle() -> str | None:
    if not (find_spec("torch") and find_spec("triton")):
        return 'the GPU needs PyTorch and Triton; run pip install ".[gpu]" in Paceline\'s folder'
    try:
        import torch
    except (ImportError, OSError) as error:
        return f"PyTorch does not load ({str(error).splitlines()[0]}); install it again"
    if torch.version.cuda is None:
        return 'this PyTorch was built without CUDA; uninstall it and run pip install ".[gpu]"'
    if not torch.cuda.is_available():
        return (
            f"PyTorch finds no GPU for CUDA {torch.version.cuda}; update the NVIDIA driver, "
            "check CUDA_VISIBLE_DEVICES"
        )
    if torch.cuda.get_device_capability() < _MIN_CAPABILITY:
        return f"the {torch.cuda.get_device_name()} has no bfloat16; use an Ampere or newer GPU"
    return None
