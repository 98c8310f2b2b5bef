"""Runs requests through the scheduler and a runner, and turns their tokens into text.

`launch` builds an `Engine`. Any thread may prepare a prompt (`prompts`) and hand in a `Submission`;
one thread runs the steps (`loop`) and reports what they produced (`outputs`).
"""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
