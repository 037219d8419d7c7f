"""Registrations, the base of `Context`, and the progress thread."""
