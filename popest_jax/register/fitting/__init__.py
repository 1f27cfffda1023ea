"""Search, intervals and counts; `pipeline` reads from top to bottom."""
