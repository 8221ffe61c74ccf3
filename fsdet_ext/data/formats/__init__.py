"""Annotation writers for generated data."""
