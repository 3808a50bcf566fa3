"""Matrix products on GGUF weights."""
