"""Fitting the weights that turn the models' outputs into scores."""
