"""`fit` and `add`: a detector from the user's labeled images."""
