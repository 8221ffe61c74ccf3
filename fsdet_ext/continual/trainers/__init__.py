"""A trainer continues the training of one kind of detector, on a copy of the model that is detecting."""
