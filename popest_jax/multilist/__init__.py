"""The multilist family."""
