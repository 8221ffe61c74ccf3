"""How long `fit` trains."""

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import fsdet_ext
from fsdet_ext.apis.detection.fit.base_heads import PREFIX, read_base_head
from fsdet_ext.apis.detection.fit.schedule import (
    compute_color_shift,
    compute_domain_shift,
    compute_feature_shift,
    compute_iteration_count,
)
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.models.prototype.projections import Projections
from fsdet_ext.structures.annotations import Box


def test_the_feature_shift_matches_a_worked_value():
    """The patches lie 2 from their mean, (4, 5), and that lies 5 from the origin. The last map does not count."""
    projections = Projections([2, 1])
    projections.semantic.origin.fill_(1)
    features = [torch.tensor([[patch]]) for patch in ([2.0, 5, 70], [6.0, 5, 0])]
    assert compute_feature_shift(projections, features) == 2.5


def test_monochrome_and_false_color_images_are_shifted():
    colors = (90, 90, 90), (250, 20, 200), (150, 120, 100), (100, 130, 160)
    assert [compute_color_shift([Image.new("RGB", (4, 4), color)]) for color in colors] == [1, 1, 0, 0]


def test_the_iteration_count_matches_worked_values():
    cases = (90, 0.1, 0, False), (65, 0.25, 0, False), (100, 0.35, 0, False), (20, 0.1, 0, True), (90, 0.1, 1, False)
    assert [compute_domain_shift(*case) for case in cases] == pytest.approx([0.2, 0.5, 0.75, 0.5, 0.75])
    cases = (0, 10, 2, 500), (0, 30, 2, 500), (0.5, 10, 2, 500), (1, 200, 2, 500), (1, 200, 2, 1200)
    assert [compute_iteration_count(*case) for case in cases] == [0, 20, 40, 300, 150]


@pytest.mark.pretrained
def test_a_drawing_is_trained_on_although_the_untrained_head_detects_it(tmp_path, monkeypatch):
    box = 30, 20, 80, 90
    image = Image.new("RGB", (112, 112), "white")
    image.paste("black", box)
    image.save(tmp_path / "a.png")
    write_annotation(tmp_path / "a.xml", image.size, [Box("block", box)])
    monkeypatch.setattr("fsdet_ext.apis.detection.fit.schedule.MAX_ITERATIONS", 2)

    def fit_model(*options):
        return fsdet_ext.fit(
            tmp_path,
            cfg_options=("views=1", "model.backbone.patches=64", "pixel_training.train_cfg.max_iters=0", *options),
        )

    untrained_detection = fit_model("train_cfg.max_iters=0").predict(image)[0]
    assert box_iou(torch.tensor([untrained_detection["box"]]), torch.tensor([box])) > 0.5
    models = fit_model(), fit_model("learned_share=0.25")
    assert models[0].stored.info["run"]["training"]["fit"]["iterations"] == 2
    name = "proposal_head.similarity_conv.weight"
    full_update, partial_update = (model.stored.state[PREFIX + name] - read_base_head()[name] for model in models)
    assert full_update.abs().max() > 1e-4
    torch.testing.assert_close(partial_update, full_update / 4, atol=1e-6, rtol=0)
