"""Tables, sentences and plots."""
