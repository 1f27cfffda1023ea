"""A table in, checked arrays out."""
