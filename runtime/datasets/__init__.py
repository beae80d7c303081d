"""Labelled sets of images, and accuracy on them."""
