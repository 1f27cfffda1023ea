"""What only capture histories need: tests of fit, candidate models, ridges and abundance."""
