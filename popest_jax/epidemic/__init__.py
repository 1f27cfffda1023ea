"""The epidemic family."""
