"""Which prompts a request's questions become, and how their logits become probabilities.

`instruct` asks any chat model. `trained` asks one that ships a `decision.json`, as it was trained.
"""
