"""Teaches the open detector classes from labelled photos, without changing the network."""
