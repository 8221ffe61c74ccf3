"""Few-shot classification heads, one method per module."""
