"""The register family."""
