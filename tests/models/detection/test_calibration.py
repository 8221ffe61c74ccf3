import json

import pytest
import torch
from mmdet.testing import demo_mm_inputs
from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.datasets.examples import Example
from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.engine.hooks.calibration_hook import CalibrationHook
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detector_setup import prepare_detector
from fsdet_ext.models.layers.prototypes import DISTANCES
from fsdet_ext.models.roi_heads.calibration import ClassificationCalibration
from fsdet_ext.models.task_modules.inputs import convert_image_to_tensor, list_dataset_examples
from tests.plugins.devices import count_host_syncs, simulate_cuda

SMALL = dict(backbone="test_convnext", weights=None, size=(128, 96))
ALL_OPTIONS = dict(centre=True, nms_iou=0.3, surround=1.0, ridge=0.3)
BOXES = torch.tensor([[0.0, 0, 60, 90], [100, 20, 190, 140]])
STRIP = torch.zeros(3, 32, 128)


@pytest.fixture
def image(tmp_path):
    torch.manual_seed(0)  # for the random classifier that each test builds next
    image = Image.effect_mandelbrot((200, 150), (-2, -1, 1, 1), 50).convert("RGB")
    image.paste("red", (0, 0, 60, 90))
    image.save(tmp_path / "shot.png")
    return image


@pytest.fixture
def shots(image, tmp_path):
    return [Example(tmp_path / "shot.png", label, tuple(box)) for label, box in enumerate(BOXES.tolist())]


def make_strip_box(first, last):
    """Return the box over these feature map positions of STRIP."""
    return torch.tensor([[32.0 * first, 0, 32 * last, 32]])


def stub_features(monkeypatch, block, features):
    """Make the classifier return `features` for the four positions of STRIP."""
    monkeypatch.setattr(block.encoder, "forward", lambda images: torch.tensor(features).T[None, :, None])
    monkeypatch.setattr(block, "_run_head", lambda pooled: pooled.flatten(1))


def calibrate(block, image, boxes, labels, scores):
    return block([image], [InstanceData(bboxes=boxes, labels=labels, scores=scores)])[0]


def test_surround_penalizes_a_fragment_of_an_object(monkeypatch):
    block = ClassificationCalibration(alpha=1, surround=0.9, **SMALL)
    block.prototypes.fit(torch.eye(2), torch.tensor([0, 1]), 2)
    stub_features(monkeypatch, block, [[1.0, 0], [1, 0], [1, 0], [0, 1]])
    scores = calibrate(
        block, STRIP, torch.cat([make_strip_box(0, 3), make_strip_box(1, 2)]), torch.tensor([0, 0]), torch.ones(2)
    )
    # The second box's context has an area of 3 positions, of which two half positions match the class.
    assert scores.tolist() == pytest.approx([1, 1 - 0.9 / 3])


def test_ridge_removes_what_a_negative_class_exuncalibrateds(monkeypatch):
    block = ClassificationCalibration(alpha=1, ridge=0.2, **SMALL)
    block.prototypes.fit(torch.tensor([[6.0, 8], [2, 0]]), torch.tensor([0, 1]), 2)
    stub_features(
        monkeypatch, block, [[1.0, 0]] * 4
    )  # the negative class; the prototype's residual is (0.6 - 0.6 / 1.2, 0.8)
    assert calibrate(block, STRIP, make_strip_box(0, 4), torch.tensor([0]), torch.ones(1)).item() == pytest.approx(
        0.1 / 0.65**0.5
    )


def test_the_base_classes_become_negative_classes_and_both_scores_are_reported(
    fsdet, tiny_config, trained, tmp_path, read
):
    options = "--protocol", "novel", "--work-dir", tmp_path, "--cfg-options", "model.calibration.ridge=0.3"
    fsdet("train", tiny_config, *options)
    counts = read_stored_model(tmp_path / "model.safetensors").state["calibration.prototypes.counts"].tolist()
    assert counts[:2] == [2, 2] and len(counts) == 4 and min(counts[2:]) > 2
    metrics = read(tmp_path / "metrics.json")
    fsdet("test", tiny_config, tmp_path / "model.safetensors", *options, "model.calibration=None")
    uncalibrated = read(tmp_path / "metrics.json")
    assert (
        uncalibrated["per_class"] == metrics["without_calibration"]["per_class"]
        and uncalibrated["without_calibration"] is None
    )
    refitted = fsdet("test", tiny_config, tmp_path / "model.safetensors", *options[:-1], "model.calibration.ridge=0.5")
    assert "Computing calibration prototypes" in refitted.err


def test_score_matches_worked_values(monkeypatch):
    block = ClassificationCalibration(alpha=0.6, min_score=0.05, **SMALL)
    # Class 0's prototype is (1, 0), class 1's is (0, 2), and class 2 has none.
    block.prototypes.fit(torch.tensor([[1.0, 1], [1, -1], [0, 2]]), torch.tensor([0, 0, 1]), 3)
    stub_features(monkeypatch, block, [[3.0, 4.0]] * 4)
    scores = calibrate(
        block, STRIP, make_strip_box(0, 4).expand(4, 4), torch.tensor([0, 1, 2, 0]), torch.tensor([0.5, 0.1, 0.3, 0.04])
    )
    assert scores.tolist() == pytest.approx([0.6 * 0.6 + 0.4 * 0.5, 0.6 * 0.8 + 0.4 * 0.1, 0.3, 0.04])


@pytest.mark.parametrize("features", ["pooled", "logits"])
@pytest.mark.parametrize("distance", DISTANCES)
def test_a_shot_matches_its_prototype_in_one_pass(image, shots, distance, features):
    block = ClassificationCalibration(alpha=1, distance=distance, features=features, **SMALL)
    block.fit(shots, 2)
    passes = []
    block.encoder.register_forward_hook(lambda *_: passes.append(1))
    scores = calibrate(
        block, convert_image_to_tensor(image), BOXES.repeat(2, 1), torch.tensor([0, 1, 1, 0]), torch.full((4,), 0.5)
    )
    assert scores[:2].tolist() == pytest.approx([1, 1], abs=1e-4)
    assert scores[2:].max() < 0.999
    assert len(passes) == 1


def test_state_carries_classifier_and_prototypes(image, shots):
    fitted = ClassificationCalibration(**SMALL)
    fresh = ClassificationCalibration(**SMALL)
    inputs = convert_image_to_tensor(image), BOXES, torch.tensor([1, 0]), torch.tensor([0.2, 0.9])
    with pytest.raises(FsdetError, match="CalibrationHook"):
        calibrate(fresh, *inputs)
    fitted.fit(shots, 2)
    fresh.load_state_dict(fitted.state_dict())
    assert torch.equal(calibrate(fresh, *inputs), calibrate(fitted, *inputs))
    assert not any(parameter.requires_grad for parameter in fresh.parameters())
    assert not fresh.train().encoder.training


@pytest.mark.parametrize("kind", ["c4", "fpn"])  # one takes BGR, the other RGB
def test_detector_rescores_the_stock_boxes_on_the_unpadded_rgb_image(stock_detector, batch, shots, kind):
    calibration = dict(type="ClassificationCalibration", **SMALL)
    stock = stock_detector(kind).eval()
    detector = stock_detector(kind, lambda m: m.update(type="CalibratedDetector", calibration=calibration)).eval()
    detector.calibration.fit([Example(shot.path, label, shot.box) for label in range(80) for shot in shots[:1]], 80)
    with torch.no_grad():
        results = zip(batch()["inputs"], stock.test_step(batch()), detector.test_step(batch()), strict=True)
        for bgr, before, after in results:
            predicted = before.pred_instances
            boxes = predicted.bboxes * torch.tensor(before.scale_factor).repeat(2).float()
            expected, order = calibrate(
                detector.calibration, bgr.flip(0).float(), boxes, predicted.labels, predicted.scores
            ).sort(descending=True, stable=True)
            assert len(predicted) > 1 and torch.equal(after.uncalibrated_instances.scores, predicted.scores)
            torch.testing.assert_close(after.pred_instances.scores, expected)
            assert sorted(after.pred_instances.bboxes.tolist()) == sorted(predicted.bboxes[order].tolist())


@pytest.mark.parametrize("backbone", ["hf-hub:someone/model", "no_such_net", "resnet18.no_such_tag", "test_vit"])
def test_rejects_unsupported_backbones(backbone):
    with pytest.raises(FsdetError, match=backbone):
        ClassificationCalibration(backbone=backbone)


def test_centering_subtracts_the_support_images_mean_feature(image, shots):
    block = ClassificationCalibration(alpha=1, centre=True, **SMALL)
    block.fit(shots, 2)
    rgb = convert_image_to_tensor(image)
    query = torch.tensor([[0.0, 0, 70, 110]])
    whole, shot, queried = block.embed_boxes(rgb, torch.cat([torch.tensor([[0.0, 0, 200, 150]]), BOXES[:1], query]))
    expected = torch.cosine_similarity(shot - whole, queried - whole, dim=0)
    assert abs(expected - torch.cosine_similarity(shot, queried, dim=0)) > 1e-3
    assert calibrate(block, rgb, query, torch.tensor([0]), torch.tensor([0.5])).item() == pytest.approx(
        expected.item(), abs=1e-4
    )


@pytest.mark.parametrize(("nms_iou", "expected"), [(None, [1, 0, 2]), (0.3, [1, 2])])
def test_second_nms_suppresses_only_within_a_class_and_an_image(nms_iou, expected):
    boxes = torch.tensor([[0.0, 0, 10, 4], [0, 0, 10, 10], [0, 0, 10, 10]])  # the first two have an IoU of 0.4
    instances = InstanceData(bboxes=boxes, labels=torch.tensor([0, 0, 1]), scores=torch.tensor([0.5, 0.6, 0.4]))
    block = ClassificationCalibration(nms_iou=nms_iou, **SMALL)
    ranked = block.rank_detections([instances, instances[:0], instances[:1], instances, instances[:0]])
    assert [indices.tolist() for indices in ranked] == [expected, [], [0], expected, []]


def test_a_batch_takes_one_pass_per_input_size_and_equals_single_images(image, shots):
    block = ClassificationCalibration(**ALL_OPTIONS, **SMALL)
    block.fit(shots, 2)
    rgb = convert_image_to_tensor(image)
    images = [rgb, rgb.mT, rgb.flip(2)[:, :147, :196], rgb]  # the third has the first's input size
    instances = InstanceData(bboxes=BOXES * 0.7, labels=torch.tensor([0, 1]), scores=torch.tensor([0.5, 0.2]))
    detections = [instances, instances[:1], instances, instances[:0]]
    expected = [block([image], [instances])[0] for image, instances in zip(images, detections, strict=True)]
    batch_sizes = []
    block.encoder.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    torch.testing.assert_close(block(images, detections), expected, atol=1e-4, rtol=1e-4)
    assert batch_sizes == [2, 1]


def test_host_syncs_on_a_gpu_do_not_grow_with_the_batch(stock_detector, shots):
    calibration = dict(type="ClassificationCalibration", **ALL_OPTIONS, **SMALL)
    counts = []
    with simulate_cuda() as device, torch.no_grad():
        detector = stock_detector("c4", lambda model: model.update(type="CalibratedDetector", calibration=calibration))
        prepare_detector(detector.to(device).eval(), "fp32")
        detector.calibration.feature_cache = object()  # fails if it is used
        detector.calibration.fit(shots, 80)
        for batch_size in (1, 4):
            with count_host_syncs() as syncs:
                samples = detector.test_step(demo_mm_inputs(batch_size, [[3, 64, 96]] * batch_size))
            assert all(len(sample.pred_instances) and sample.pred_instances.scores.is_cuda for sample in samples)
            counts.append(syncs.count_in("fsdet_ext/models/"))
            assert not [site for site in syncs.uploads if "fsdet_ext/models/" in site]
    assert 0 < counts[0] == counts[1]


def test_configure_resolves_the_base_classes_or_removes_the_hook():
    base = {"type": "BoxListDataset"}
    calibrated = StageContext(ConfigDict(calibration=SMALL), base_dataset=base)
    assert CalibrationHook.configure(ConfigDict(rivals="base"), calibrated) == {"rivals": base}
    assert CalibrationHook.configure(ConfigDict(), calibrated) == {}
    assert CalibrationHook.configure(ConfigDict(), StageContext(ConfigDict(calibration=None))) is None


def test_examples_are_listed_once_through_nested_wrappers(tmp_path):
    def write_dataset(name, label):
        instances = [dict(bbox=[0, 0, 5, 5], bbox_label=label, ignore_flag=ignore_flag) for ignore_flag in (0, 1)]
        record = dict(img_path=f"{name}.png", width=9, height=8, instances=instances)
        (tmp_path / f"{name}.json").write_text(json.dumps(dict(metainfo=dict(classes=["a", "b"]), data_list=[record])))
        return dict(type="BaseDetDataset", ann_file=str(tmp_path / f"{name}.json"))

    init_default_scope("mmdet")
    first = write_dataset("first", 0)
    repeated = dict(type="RepeatDataset", times=3, dataset=write_dataset("second", 1))
    concatenated = dict(type="ConcatDataset", datasets=[first, repeated, first])
    examples, metainfo = list_dataset_examples(dict(type="MultiImageMixDataset", dataset=concatenated, pipeline=[]))
    assert [(example.path.name, example.label) for example in examples] == [("first.png", 0), ("second.png", 1)]
    assert metainfo["classes"] == ["a", "b"]
