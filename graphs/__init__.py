"""Short pipelines on the public API, each captured once and replayed."""
