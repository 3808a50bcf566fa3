"""Compiles, allocates, launches and captures. It runs plans and knows no op by name."""
