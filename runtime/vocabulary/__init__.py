"""Prompts, and their embeddings for each model."""
