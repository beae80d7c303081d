"""Builds bundles. The only package that imports torch."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # its assertions on tensors do not export
