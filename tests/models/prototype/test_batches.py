"""FrozenDetector as an mmdet model: batches, devices, host syncs and the feature cache."""

import numpy as np
import pytest
import torch
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import Compose, pseudo_collate

from fsdet_ext.bundled import find_config
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.feature_cache import FeatureCache
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.backbones.frozen_encoder import FrozenEncoder
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.prototype.episodes import SupportBank
from fsdet_ext.models.prototype.prototypes import BoxEmbeddings
from tests.plugins.devices import count_host_syncs, simulate_cuda

ENCODER = dict(type=FrozenEncoder, name="test_vit", weights=None, patches=48)


def build_detector(num_classes=3, detector_class=FrozenDetector, backbone=None, **options):
    """Returns a detector with random weights and prototypes."""
    torch.manual_seed(0)
    options.setdefault("test_cfg", dict(min_presence=-1, score_thr=0, min_proposals=8))
    detector = detector_class(ENCODER | (backbone or {}), num_classes, channels=6, **options).eval()
    for head in detector.heads:
        patches = torch.randn(200, sum(head.projections.map_channels)) / 8
        head.projections.fit(patches, patches, torch.arange(200) % head.num_classes)
        head.prototypes.set_rows(torch.randn_like(head.prototypes.means), torch.ones(head.num_classes))
    return detector


def make_batch(detector, shapes):
    pipeline = Compose(list(map(TRANSFORMS.build, detector.get_test_pipeline()[1:])))
    return pseudo_collate(
        [
            pipeline(
                dict(
                    img=np.random.default_rng(index).integers(0, 256, (*shape, 3), np.uint8),
                    img_path=str(index),
                    ori_shape=shape,
                    gt_bboxes=HorizontalBoxes([[5.0, 5, 40, 30]]),
                    gt_bboxes_labels=np.array([index % 3]),
                )
            )
            for index, shape in enumerate(shapes)
        ]
    )


@torch.no_grad()
def detect(detector, batch):
    return [sample.pred_instances for sample in detector.test_step(batch)]


def test_the_pipeline_resizes_boxes_with_the_image():
    batch = make_batch(build_detector(), [(60, 80)])
    assert batch["inputs"][0].shape == (3, 96, 128)  # 6 by 8 patches of 16 pixels
    assert batch["data_samples"][0].gt_instances.bboxes.tensor.tolist() == [[8, 8, 64, 48]]


@pytest.mark.parametrize("options", [{}, dict(adapter={}, groups=[2, 1])])
def test_a_result_does_not_depend_on_the_rest_of_the_batch(options):
    detector = build_detector(**options)
    for head in detector.heads:
        head.test_cfg["min_presence"] = 0.02
        head.proposal_head.out.bias.data[:] = torch.tensor([-0.85, -2, -2, -2, -2])  # crowds of different sizes
        head.proposal_head.out.weight.data[0] *= 30
    batch = make_batch(detector, [(60, 80), (90, 50), (120, 160), (60, 80)])
    together = detect(detector, batch)
    assert len({len(instances) for instances in together}) > 2
    for index, actual in enumerate(together):
        (expected,) = detect(detector, {key: values[index : index + 1] for key, values in batch.items()})
        assert actual.labels.tolist() == expected.labels.tolist()
        torch.testing.assert_close(actual.scores, expected.scores)
        torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, dict(adapter={})])
def test_host_syncs_do_not_grow_with_the_images_or_classes(options):
    counts = []
    for image_count, num_classes in ((2, 3), (8, 6)):
        detector = build_detector(num_classes, **options)
        head = detector.heads[0]
        head.train_cfg["crop"] = 0.7 if options else None
        labels = torch.arange(num_classes)
        boxes = BoxEmbeddings(head.prototypes.means, labels, labels, *torch.ones(2, num_classes))
        with simulate_cuda() as device:
            detector.to(device)
            head.support_bank = SupportBank(boxes.to(device), list("abcdef"), torch.ones(num_classes, device=device))
            detect(detector, make_batch(detector, [(60, 80)]))  # computes the templates
            batch = make_batch(detector, [(60, 80)] * image_count)
            with count_host_syncs() as test_syncs:
                detections = detect(detector, batch)
            with count_host_syncs() as train_syncs:
                losses = detector(**detector.data_preprocessor(batch, training=True), mode="loss")
                sum(losses.values()).backward()
            assert all(instances.bboxes.is_cuda and len(instances) for instances in detections)
        counts.append((test_syncs.total, train_syncs.total))
    assert counts[0] == counts[1] and 0 < max(counts[0]) <= 16


def test_the_head_runs_only_for_the_likeliest_classes():
    detector = build_detector(20)
    batch = make_batch(detector, [(60, 80)])
    head = detector.heads[0]
    class_counts = []
    head.proposal_head.register_forward_pre_hook(lambda _, args: class_counts.append(args[0].classes.numel()))
    assert detect(detector, batch)[0].labels.unique().tolist() == list(range(20))
    head.test_cfg["max_classes"] = 3
    assert len(detect(detector, batch)[0].labels.unique()) == 3
    head.test_cfg["min_presence"] = 9
    assert not len(detect(detector, batch)[0]) and class_counts == [20, 3]


@pytest.mark.parametrize("name", ["voc_split1_1shot", "coco_1shot"])
def test_a_config_has_no_class_limit_and_its_pipelines_follow_the_backbone(name):
    cfg = read_config(find_config(f"fsod/frozen/{name}.py"))
    assert cfg.model.test_cfg.max_classes is None
    cfg.model.backbone.update(name="test_vit", patches=100)
    FrozenDetector.complete_config(cfg)
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        assert loader.dataset.pipeline[-2] == dict(type="ResizeToPatchGrid", patches=100, stride=16)


def test_an_image_off_the_patch_grid_is_rejected():
    with pytest.raises(FsdetError, match="ResizeToPatchGrid', patches=48, stride=16"):
        build_detector().extract_feat(torch.zeros(1, 3, 60, 80))


class ScaledFeaturesDetector(FrozenDetector):
    def __init__(self, *args, scale, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = scale

    def combine_maps(self, maps, luminance):
        return super().combine_maps(maps, luminance) * self.scale


class ScaledEncoder(FrozenEncoder):
    def __init__(self, scale, **kwargs):
        super().__init__(**kwargs)
        self._scale = scale

    def forward(self, inputs):
        return [self._scale * level for level in super().forward(inputs)]


def test_each_variant_of_a_detector_gets_its_own_cached_features(tmp_path):
    hooked = build_detector()
    hooked.backbone.net.blocks[0].register_forward_hook(lambda module, inputs, output: -output)
    detectors = [
        build_detector(),
        *(build_detector(detector_class=ScaledFeaturesDetector, scale=scale) for scale in (2, 3)),
        *(build_detector(backbone=dict(type=ScaledEncoder, scale=scale)) for scale in (2, 3)),
        hooked,
    ]
    inputs = 255 * torch.rand(1, 3, 64, 64)
    for detector in detectors:
        (expected,) = detector.extract_feat(inputs)
        detector.feature_cache = FeatureCache(tmp_path, 1, "fp32")
        assert all(torch.equal(detector.extract_feat(inputs)[0], expected) for _ in range(2))
    assert len(list(tmp_path.iterdir())) == 5  # detectors that differ only after the encoder share its output
