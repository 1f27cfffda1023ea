"""Inference that knows no model. Import from its modules, so that a fit loads only what it uses."""
