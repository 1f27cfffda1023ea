"""The plain path under automatic differentiation, and the fast ways to the same numbers."""
