"""Grouped GEMMs on block-scaled FP8."""
