"""One family to a module: its public functions, and beside them the plans that they run."""
