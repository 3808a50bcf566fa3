"""Readers and writers of checkpoint file formats. They depend on no op."""
