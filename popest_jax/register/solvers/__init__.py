"""The plain forward recursion, and a fast way to the same numbers."""
