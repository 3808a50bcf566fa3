"""Measures kernel configs, and fits the cost models that select among them."""
