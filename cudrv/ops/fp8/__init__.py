"""Grouped FP8 quantization."""
