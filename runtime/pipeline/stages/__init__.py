"""The steps that presets are made of."""
