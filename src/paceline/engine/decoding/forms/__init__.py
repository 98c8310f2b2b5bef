"""Thoughts and tool calls, in the form that each family of models writes them.

`families` declares each form once. From a declaration, `reply_grammar` makes the grammar that keeps
a call well formed, and `parser` reads the reply back into a thought, text and calls.
"""
