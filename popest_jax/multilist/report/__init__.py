"""Tables, notes and plots, gathered into a `Result`."""
