"""mmpretrain's inference APIs give the results of `fsdet predict`."""

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.runner import load_checkpoint
from mmpretrain import ImageClassificationInferencer, get_model, inference_model
from PIL import ExifTags, Image

import fsdet_ext
from fsdet_ext.cli import main
from fsdet_ext.errors import FsdetError

TINY_OPTIONS = ["model.backbone.name=test_vit", "model.backbone.weights=None", "model.size=32"]


def make_samples(class_name, seed):
    """Return a 16-bit image whose classes differ by less than one 8-bit level, and only in orientation."""
    samples = np.random.default_rng(seed).normal(30_000, 4, (24, 24))
    samples[{"right": np.s_[:, 12:], "top": np.s_[:12]}[class_name]] += 100
    return samples.astype(np.uint16)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("mmpretrain")
    for class_name in ("right", "top"):
        (root / "data" / class_name).mkdir(parents=True)
        for seed in range(3):
            Image.fromarray(make_samples(class_name, seed)).save(root / "data" / class_name / f"{seed}.png")
    assert main(["fit", str(root / "data"), "-o", str(root / "m.safetensors"), "--cfg-options", *TINY_OPTIONS]) == 0
    return root


def assert_same_results(results, expected_results):
    assert [result["pred_class"] for result in results] == [expected["label"] for expected in expected_results]
    scores = [expected["score"] for expected in expected_results]
    assert [result["pred_score"] for result in results] == pytest.approx(scores, abs=1e-4)


def test_a_fitted_classifier_keeps_its_intensity_mapping_and_exif_rotation(root, tmp_path):
    samples = make_samples("right", 9)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8  # displayed rotated by 90 degrees counterclockwise
    Image.fromarray(samples).save(tmp_path / "plain.png")
    Image.fromarray(samples).save(tmp_path / "rotated.png", exif=exif)
    sources = [str(tmp_path / "plain.png"), tmp_path / "rotated.png", samples]
    expected = fsdet_ext.load(root / "m.safetensors").predict(sources)
    assert [result["label"] for result in expected] == ["right", "top", "right"]

    inferencer = ImageClassificationInferencer(str(root / "m.config.py"), str(root / "m.safetensors"))
    assert_same_results(inferencer(sources), expected)
    assert_same_results([inference_model(inferencer.model, sources[0])], expected[:1])


def test_an_unknown_image_has_a_low_score_and_a_flag(root):
    noise = np.random.default_rng(0).integers(0, 2, (8, 8, 3), dtype=np.uint8) * np.uint8(255)
    predictor = fsdet_ext.load(root / "m.safetensors")
    assert predictor.predict(noise)["label"] is None
    inferencer = ImageClassificationInferencer(str(root / "m.config.py"), str(root / "m.safetensors"))
    assert_same_results(inferencer(noise[..., ::-1]), [predictor.predict(noise, score_threshold=0)])
    samples = inferencer([noise[..., ::-1], make_samples("top", 9)], return_datasamples=True, batch_size=2)
    assert [bool(sample.is_unknown) for sample in samples] == [True, False]
    assert samples[1].pred_label.tolist() == [1]


def test_loading_weights_replaces_the_adapted_supports(root, tmp_path):
    model = get_model(str(root / "m.config.py"))
    inputs = torch.zeros(2, 3, 32, 32)
    with pytest.raises(FsdetError, match="no support set"):
        model(inputs)
    load_checkpoint(model, str(root / "m.safetensors"))
    logits = model(inputs)
    state = model.state_dict()
    model.load_state_dict(state | {"supports.labels": 1 - state["supports.labels"]})
    torch.testing.assert_close(model(inputs), logits.flip(1))
    assert model.extract_feat(inputs)[0].shape == (2, model.head.channels)


def test_a_run_predicts_from_its_resolved_config(episodic_config, color_dataset, fsdet, tmp_path):
    """Its head tunes by gradient descent, which must work under `inference_mode` too."""
    fsdet("train", episodic_config, "--work-dir", tmp_path, "--no-test")
    paths = [str(color_dataset / f"novel/c{index}/0.png") for index in (7, 8, 9)]
    expected = fsdet_ext.load(tmp_path / "model.safetensors").predict(paths)
    model = get_model(str(tmp_path / "resolved_config.py"), pretrained=str(tmp_path / "model.safetensors"))
    with torch.inference_mode():
        assert_same_results([inference_model(model, path) for path in paths], expected)


def test_other_models_keep_the_stock_inferencer(root):
    cfg = Config(
        dict(
            model=dict(type="ImageClassifier", backbone=dict(type="Conv4", widths=(2,))),
            test_dataloader=dict(dataset=dict(type="CustomDataset", pipeline=[dict(type="PackInputs")])),
        )
    )
    (batch,) = ImageClassificationInferencer(cfg, pretrained=False).preprocess([str(root / "data/top/0.png")])
    assert batch["inputs"].unique().tolist() == [30_000 // 256]
