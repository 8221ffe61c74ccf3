"""Model logic without trainable weights."""
