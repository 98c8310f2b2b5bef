"""A Hugging Face id or a folder, turned into plain parts: shapes, weights and a tokenizer."""

from paceline.models.description import ModelDescription, Task
from paceline.models.model import Model, load_model
from paceline.models.sources.decision_config import DecisionConfig
from paceline.models.template import ChatTemplate, RenderBudget
from paceline.models.tokenizer import Detokenizer, Tokenizer
from paceline.models.weights.checkpoint import Checkpoint
from paceline.models.weights.tensors import Tensor

__all__ = [
    "ChatTemplate",
    "Checkpoint",
    "DecisionConfig",
    "Detokenizer",
    "Model",
    "ModelDescription",
    "RenderBudget",
    "Task",
    "Tensor",
    "Tokenizer",
    "load_model",
]
