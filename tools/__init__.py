"""Benchmarks and checks for developers. Not installed."""
