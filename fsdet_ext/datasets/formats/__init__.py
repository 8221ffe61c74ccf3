"""One reader per label format. `labels.py` defines what a reader returns."""
