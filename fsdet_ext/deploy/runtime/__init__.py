"""Runs exported models in onnxruntime. It imports neither PyTorch nor an OpenMMLab package."""
