"""The HTTP server of `fsdet serve`. It imports PyTorch only through the model that it is given."""
