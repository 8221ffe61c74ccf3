"""Resolves a user's directory into a task, splits and label files."""
