"""The release number. It has a module of its own so that subpackages need not import the root package."""

__version__ = "0.1.0"
