"""Plans to bundles of cubins, a manifest and a C header, and back. docs/export.md has the format."""
