"""Ranks deferred tools for `tool_search`, by keywords (BM25) and optionally by embeddings."""
