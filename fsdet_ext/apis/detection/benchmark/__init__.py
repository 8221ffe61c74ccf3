"""A few-shot detection run: the base stage, fine-tuning and testing."""
