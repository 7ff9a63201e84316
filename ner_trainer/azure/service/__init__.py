"""Talking to a workspace through azure-ai-ml. Only `history` touches what is private in that package."""
