"""Benchmarks, one module to a family. docs/benchmarks.md has the method."""
