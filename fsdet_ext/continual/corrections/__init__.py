"""`fsdet serve`'s updates: new model versions from the corrections that are submitted in Label Studio."""
