"""The write side: documents, their chunks in Qdrant, and who owns which KV."""
