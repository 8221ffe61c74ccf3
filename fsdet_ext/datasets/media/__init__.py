"""Image and video decoding, and intensity mapping."""
