"""`--select auto`: the choice of what a spec leaves unsaid, and the doubt about that choice."""
