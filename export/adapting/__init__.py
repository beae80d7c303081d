"""Trains the open detector's adapters."""
