"""Builds bundles. The only package that imports torch."""
