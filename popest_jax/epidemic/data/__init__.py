"""From a table to a checked series."""
