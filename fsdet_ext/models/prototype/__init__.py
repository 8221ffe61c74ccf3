"""The prototype head of the frozen-backbone detector. docs/frozen.md describes its design."""
