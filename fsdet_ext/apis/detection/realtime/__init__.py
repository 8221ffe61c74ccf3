"""The real-time detector: its distillation from a fitted detector, and its fine-tuning."""
