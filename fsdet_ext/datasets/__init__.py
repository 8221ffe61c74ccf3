"""Data set readers, splits, K-shot sampling, and image and video decoding."""
