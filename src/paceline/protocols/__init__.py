"""Wire formats and their translation to engine calls. Nothing here knows about HTTP."""
