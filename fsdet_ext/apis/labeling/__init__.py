"""What to label: `fsdet select` chooses new images, and `fsdet check --model` audits existing labels."""
