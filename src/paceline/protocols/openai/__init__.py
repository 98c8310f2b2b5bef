"""OpenAI's chat and text completions: `requests` reads a body, and `replies` writes the answer."""
