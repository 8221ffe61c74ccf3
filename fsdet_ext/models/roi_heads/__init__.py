"""Heads that score and refine region proposals."""
