"""OpenAI's embeddings, and reranking as Cohere and Jina shape it. Errors have OpenAI's shape."""
