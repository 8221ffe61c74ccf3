import numpy as np
import pytest
from PIL import Image

from fsdet_ext.apis.detection_predictor import DetectionPredictor
from fsdet_ext.structures.detections import DetectionArrays


class PatchDetector(DetectionPredictor):
    """Reads one object from the image's top left patch: its score from the red level, its class from the green."""

    def __init__(self):
        self.classes = ["dent", "<crack>"]
        self.thresholds = [0.5, 0.5]
        self.intensity = None
        self.batch_size = 2
        self.tile = 0
        self.image_count = 0

    def _detect_windows(self, images, max_pending):
        for image in images:
            self.image_count += 1
            red, green, _ = image.getpixel((4, 4))
            yield DetectionArrays(np.array([[0.0, 0, 16, 16]]), np.array([red / 255]), np.array([green // 128]))


@pytest.fixture
def patch_detector(tmp_path, monkeypatch):
    """The model that `select` and `check` load. The working directory is `tmp_path`."""
    model = PatchDetector()
    monkeypatch.chdir(tmp_path)
    for subcommand in ("select", "check"):
        monkeypatch.setattr(f"fsdet_ext.cli.{subcommand}.load_model", lambda args: model)
    return model


@pytest.fixture(scope="session")
def create_patch_image():
    """Returns an image for `PatchDetector`, on a smooth random background."""

    def create(seed, score=0.6, label=0):
        pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
        image = Image.fromarray(pixels).resize((128, 96))
        image.paste((round(255 * score), 255 * label, 0), (0, 0, 16, 16))
        return image

    return create
