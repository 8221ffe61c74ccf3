"""Opens an exported model."""

from pathlib import Path

from fsdet_ext.deploy.runtime.predictors import OnnxClassifier, OnnxDetector
from fsdet_ext.deploy.runtime.session import OnnxSession


def load_onnx(path: Path, device: str | None = None, batch_size: int | None = None) -> OnnxDetector | OnnxClassifier:
    session = OnnxSession(path, device)
    predictor_class = OnnxDetector if session.metadata.task == "detection" else OnnxClassifier
    return predictor_class(session, batch_size)
