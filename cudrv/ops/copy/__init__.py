"""Strided copies between device arrays."""
