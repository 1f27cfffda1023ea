"""Searches, posteriors and intervals. `pipeline` runs them in order."""
