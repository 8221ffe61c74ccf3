"""Reviewers decide which detections become pseudo-labels. Each is registered in mmdet's MODELS."""
