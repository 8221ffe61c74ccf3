"""Runs the teacher: its features for every sample, and its detections where labels are missing."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample, detect_in_samples, encode_samples
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.detection.realtime.soft_labels import SoftSample, add_detections, build_soft_sample
from fsdet_ext.engine.tensor_store import TensorStore


class Teacher:
    """A detector from `fit`. It imparts `feature_channels` principal axes of its features, if it has a pixel branch."""

    def __init__(self, detector: Detector, feature_channels: int, store: TensorStore) -> None:
        self.detector = detector
        self.feature_channels = feature_channels if detector.model.pixel_branches else 0
        self.store = store

    def label_samples(self, windows: Iterable[Sample], patch_count: int) -> Iterator[SoftSample]:
        """Yield each sample, stored at a size of `patch_count`. A partial one also has the teacher's detections."""
        model = self.detector.model
        pairs = ((sample, sample) for sample in windows)
        for item in encode_samples(model, pairs, self.detector.batch_size):
            sample = item.sample
            if sample.partial:
                detections = self._detect_objects(item)
                sample = add_detections(sample, detections, self.detector.classes, self.detector.thresholds)
            load_features = None
            if self.feature_channels:
                features = model.pixel_branches[0].project_features(item.features)  # by ascending variance
                load_features = self.store.add(features[-self.feature_channels :].cpu().clone())
            stored = samples.store_image(samples.downscale_sample(sample, patch_count), self.store)
            yield build_soft_sample(replace(stored, partial=False), self.detector.classes, (), load_features)

    def _detect_objects(self, item: EncodedSample) -> InstanceData:
        if self.detector.tile:
            (detections,) = self.detector.detect_images([item.sample.image])
            return detections
        (detections,) = detect_in_samples(self.detector.model.get_groups(), [item])
        return detections
