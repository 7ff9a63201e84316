"""Sentence pairs: one encoder for both texts, trained so that the cosine of their embeddings means something."""
