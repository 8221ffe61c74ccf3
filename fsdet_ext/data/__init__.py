"""Generators of synthetic images, videos and annotations for the demo, the tutorial and the tests."""
