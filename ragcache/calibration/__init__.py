"""Measuring quality and speed, and fitting a model's profile."""
