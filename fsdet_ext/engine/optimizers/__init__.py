"""The optimizer, the optimizer wrapper and the learning rate schedule that the bundled configs use."""
