"""Tables, notes and plots."""
