"""Metrics and the matching of detections to ground truth."""
