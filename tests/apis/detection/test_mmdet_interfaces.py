"""Few-shot runs with mmdet's checkpoints, data sets, metrics, validation and detectors, and with a custom detector."""

import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from mmdet.apis import init_detector
from mmdet.registry import MODELS
from mmengine.config import Config
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fsdet_ext.apis.detection.benchmark.task import DetectionTask
from fsdet_ext.bundled import find_config
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.voc import VocData
from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.engine.config import read_config
from fsdet_ext.errors import FsdetError

TINY_RETINANET = """
_base_ = {base!r}
few_shot = dict(data_root={root!r}, train_sets=["2007/train"], test_set="2007/test", shot=2, protocol="generalized",
    base_classes=["disc", "square"], novel_classes=["star", "moon"])
model = dict(
    backbone=dict(depth=18, base_channels=8, stem_channels=8, init_cfg=dict(weights=None)),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    bbox_head=dict(in_channels=8, feat_channels=8, stacked_convs=1, anchor_generator=dict(octave_base_scale=2)),
    test_cfg=dict(score_thr=0.0, nms_pre=100, max_per_img=50),
)
_base_.train_dataloader.dataset.pipeline[2].scales = [(96, 64)]
_base_.test_dataloader.dataset.pipeline[1].scale = (96, 64)
precision = "fp32"
train_cfg = dict(max_iters=2, effective_batch=2)
base_stage = dict(train_cfg=dict(max_iters=2, effective_batch=2))
"""
CLASSIFIER_KEY = "bbox_head.retina_cls.weight"
ANCHOR_COUNT = 9


@pytest.fixture(scope="module")
def retinanet_config(tmp_path_factory, scenes):
    path = tmp_path_factory.mktemp("config") / "retinanet.py"
    base = find_config("fsod/baselines/retinanet_voc_split1_1shot.py")
    path.write_text(TINY_RETINANET.format(base=str(base), root=str(scenes)))
    return path


@pytest.fixture
def write_config(retinanet_config, tmp_path):
    def write(text=""):
        path = tmp_path / "config.py"
        path.write_text(f"_base_ = {str(retinanet_config)!r}\n{text}")
        return path

    return write


@pytest.fixture
def train(fsdet, write_config, tmp_path):
    return lambda text, *flags, **options: fsdet(
        "train", write_config(text), "--work-dir", tmp_path / "run", *flags, **options
    )


@pytest.fixture
def write_checkpoint(retinanet_config, tmp_path):
    """Saves a stock RetinaNet in the format of mmengine's Runner."""

    def write(class_count, classes):
        settings = read_config(retinanet_config).model
        settings.bbox_head.num_classes = class_count
        state = MODELS.build(settings).state_dict()
        meta = {"dataset_meta": {"classes": classes}} if classes else {}
        torch.save({"meta": meta, "state_dict": state}, tmp_path / "epoch_12.pth")
        return tmp_path / "epoch_12.pth", state

    return write


def test_retinanet_runs_the_protocol_and_opens_in_init_detector(train, tmp_path, read, fsdet, retinanet_config):
    train("")
    metrics = read(tmp_path / "run/metrics.json")
    assert list(metrics["per_class"]) == ["disc", "square", "star", "moon"]
    model_path = tmp_path / "run/model.safetensors"
    detector = init_detector(tmp_path / "run/resolved_config.py", str(model_path), device="cpu")
    assert list(detector.dataset_meta["classes"]) == list(metrics["per_class"])
    assert torch.equal(detector.state_dict()[CLASSIFIER_KEY], read_stored_model(model_path).state[CLASSIFIER_KEY])
    fsdet("test", retinanet_config, model_path, "--work-dir", tmp_path / "test", "--batch-size", 4, "--device", "cpu")
    assert read(tmp_path / "test/metrics.json")["overall"] == pytest.approx(metrics["overall"])


@pytest.mark.parametrize(("classes", "disc_label"), [(("other", "Square", "disc"), 2), (None, 0)])
def test_an_mmdet_checkpoint_is_the_base_model(train, write_checkpoint, tmp_path, classes, disc_label):
    path, state = write_checkpoint(len(classes or "ab"), classes)
    log = train(f"load_from = {str(path)!r}\ntrain_cfg = dict(max_iters=0)", "--no-test").out
    assert "base stage" not in log
    assert ("has no class names" in log) == (classes is None)
    old_rows = state[CLASSIFIER_KEY].unflatten(0, (ANCHOR_COUNT, -1))
    new_rows = (
        read_stored_model(tmp_path / "run/model.safetensors").state[CLASSIFIER_KEY].unflatten(0, (ANCHOR_COUNT, 4))
    )
    assert torch.equal(new_rows[:, :2], old_rows[:, [disc_label, 1]])


@pytest.mark.parametrize(
    ("class_count", "classes", "message"),
    [(2, ("disc", "Star"), "trained on the novel classes star"), (4, None, "36 rows, which do not fit its 2 classes")],
)
def test_a_checkpoint_that_may_know_a_novel_class_is_rejected(train, write_checkpoint, class_count, classes, message):
    path, _ = write_checkpoint(class_count, classes)
    assert message in train(f"load_from = {str(path)!r}", status=1).err


def test_an_mmdet_checkpoint_is_tested_from_a_url(fsdet, retinanet_config, write_checkpoint, tmp_path, read):
    path, _ = write_checkpoint(2, ("Star", "disc"))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        fsdet("test", retinanet_config, url, "--work-dir", tmp_path / "test")
    metrics = read(tmp_path / "test/metrics.json")
    assert list(metrics["per_class"]) == ["star", "disc"]
    assert metrics["novel"] == metrics["per_class"]["star"]


STOCK_COCO = """
few_shot = dict(base_classes=None)
mosaic = dict(type="Mosaic", img_scale=(64, 48))
loading = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
coco = dict(type="CocoDataset", data_root={root!r}, data_prefix=dict(img="VOC2007/JPEGImages/"), backend_args=None)
train_dataloader = dict(dataset=dict(
    _delete_=True, type="MultiImageMixDataset", pipeline=[mosaic, dict(type="PackDetInputs")],
    dataset=dict(type="RepeatDataset", times=2, dataset=dict(type="ClassBalancedDataset", oversample_thr=0.5,
        dataset=dict(coco, ann_file={train!r}, filter_cfg=dict(filter_empty_gt=True), pipeline=loading)))))
test_dataloader = dict(dataset=dict(coco, ann_file={test!r}))
test_evaluator = dict(type="CocoMetric", outfile_prefix={prefix!r}, style="coco")
"""


def test_stock_coco_data_sets_wrappers_and_metric(train, scenes, tmp_path, write_coco, read):
    """The categories are in another order than the labels, and the ids differ from the indices."""
    for name in ("train", "test"):
        path = tmp_path / f"{name}.json"
        content = write_coco(
            path, VocData(scenes).read_set(f"2007/{name}"), ["moon", "square", "unused", "star", "disc"]
        )
        for image in content["images"]:
            image.update(id=image["id"] + 100, file_name=image["file_name"].rpartition("/")[2])
        for annotation in content["annotations"]:
            annotation["image_id"] += 100
        Config(content).dump(path)
    paths = {name: str(tmp_path / f"{name}.json") for name in ("train", "test")}
    train(STOCK_COCO.format(root=str(scenes), prefix=str(tmp_path / "results"), **paths))

    metrics = read(tmp_path / "run/metrics.json")
    assert metrics["protocol"]["base_classes"] == ["square", "disc"]
    assert metrics["protocol"]["shot_counts"] == dict.fromkeys(["square", "disc", "star", "moon"], 2)
    ground_truth = COCO(paths["test"])
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "results.bbox.json")), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert reference.stats[1] > 0
    assert metrics["overall"]["AP50"] == pytest.approx(100 * reference.stats[1])
    assert metrics["other_metrics"]["coco/bbox_mAP_50"] == pytest.approx(reference.stats[1], abs=6e-4)


def test_mmdets_voc_data_config_names_the_sets():
    cfg = read_config(find_config("fsod/baselines/retinanet_voc_split1_1shot.py"))
    stock = Config.fromfile(find_stock_config("_base_/datasets/voc0712.py"))
    cfg.few_shot.update(data_root="elsewhere", train_sets=["2007/train"], test_set="2007/val")
    cfg.train_dataloader.dataset = stock.train_dataloader.dataset
    cfg.test_dataloader.dataset = stock.test_dataloader.dataset
    DetectionTask().normalize_config(cfg)
    assert cfg.few_shot.train_sets == ["2007/trainval", "2012/trainval"]
    assert cfg.few_shot.test_set == "2007/test"
    assert cfg.few_shot.data_root.endswith("data/VOCdevkit")
    assert cfg.train_dataloader.dataset.times == 3
    assert cfg.train_dataloader.dataset.dataset.filter_cfg.min_size == 32
    cfg.train_dataloader.dataset.dataset.type = "LVISV1Dataset"
    with pytest.raises(FsdetError, match="LVISV1Dataset"):
        DetectionTask().normalize_config(cfg)


def find_stock_config(name):
    return f"{sys.modules['mmdet'].__path__[0]}/.mim/configs/{name}"


VALIDATION = """
val_cfg = dict(type="ValLoop")
few_shot = dict(val_holdout=0.4)
train_cfg = dict(max_iters=3, val_interval=1)
default_hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=3, save_best="fsdet/novel_AP50", rule="greater"))
"""


def test_the_model_file_holds_the_best_validated_weights(train, tmp_path, monkeypatch, read):
    scores = iter([10.0, 30.0, 20.0])
    validation_sets = []

    def report_score(metric, results):
        validation_sets.append(BoxList.read(metric.ann_file))
        return {"novel_AP50": next(scores)}

    monkeypatch.setattr("fsdet_ext.evaluation.few_shot_metric.FewShotMetric.compute_metrics", report_score)
    train(VALIDATION + f"cache_dir = {str(tmp_path)!r}", "--no-test")
    model = read_stored_model(tmp_path / "run/model.safetensors")
    torch.testing.assert_close(model.state, read_stored_model(tmp_path / "run/iter_2.pth").state, rtol=0, atol=0)
    assert not torch.equal(
        model.state[CLASSIFIER_KEY], read_stored_model(tmp_path / "run/iter_3.pth").state[CLASSIFIER_KEY]
    )
    assert model.info["run"]["protocol"]["val_set"] == "held-out training images"

    validation_paths = {image.path for image in validation_sets[0].images}
    assert validation_paths and all("train" in path for path in validation_paths)
    training_sets = [boxes for boxes in map(BoxList.read, tmp_path.glob("boxes/*.json")) if boxes != validation_sets[0]]
    assert len(training_sets) == 2  # the base training set and the shots
    assert validation_paths.isdisjoint(image.path for boxes in training_sets for image in boxes.images)


CUSTOM_DETECTOR = """
from mmdet.models import RetinaNet
from mmdet.registry import MODELS

@MODELS.register_module(force=True)
class ScaledRetinaNet(RetinaNet):
    def __init__(self, scale, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def extract_feat(self, batch_inputs):
        return tuple(self.scale * level for level in super().extract_feat(batch_inputs))
"""


def test_a_detector_beside_its_config_sweeps_and_tests(fsdet, write_config, tmp_path, monkeypatch, read):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(MODELS.module_dict, "ScaledRetinaNet", None)
    (tmp_path / "scaled_retinanet.py").write_text(CUSTOM_DETECTOR)
    config = write_config(
        'custom_imports = dict(imports=["scaled_retinanet"])\nmodel = dict(type="ScaledRetinaNet", scale=2)'
    )
    fsdet("sweep", config, "-o", tmp_path / "sweep", "--device", "cpu", "--batch-size", 2)

    sys.path.remove(str(tmp_path))
    del sys.modules["scaled_retinanet"]
    run = tmp_path / "sweep/default/split1_2shot_generalized_seed0"
    fsdet("test", run / "resolved_config.py", run / "model.safetensors", "--work-dir", tmp_path / "test")
    del sys.modules["scaled_retinanet"]
    assert read(tmp_path / "test/metrics.json")["overall"] == pytest.approx(read(run / "metrics.json")["overall"])
