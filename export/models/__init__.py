"""Models in export form: fixed shapes, uint8 pixels in, no operator that needs a plugin."""
