"""`fsdet train` and `fsdet test` for the configs in configs/continual."""
