"""A few-shot classification run: pre-training, episodic training and testing."""
