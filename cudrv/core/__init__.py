"""Types, array specs, validation and plans. Imports no CUDA package."""
