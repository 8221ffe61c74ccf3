import pytest
import torch
from mmdet.testing import demo_mm_inputs
from mmengine.config import ConfigDict
from mmengine.runner.checkpoint import get_state_dict, load_state_dict
from PIL import Image

from fsdet_ext.datasets.examples import Example, list_directory_examples
from fsdet_ext.engine.hooks.sample_amplification_hook import SampleAmplificationHook, build_bank, record_valid_ratios
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.models.layers.prototypes import DISTANCES, Prototypes
from fsdet_ext.models.necks.sample_amplification import DRAWS, SampleAmplificationNeck
from tests.plugins.devices import count_host_syncs, simulate_cuda


def build_prototypes(*rows):
    bank = Prototypes()
    bank.fit(torch.tensor(rows), torch.arange(len(rows)), len(rows))
    return bank


def test_corrected_prototype_matches_worked_values():
    # Cosines to (3, 4) are 0.6, 0.8 and -0.6, so the top two weigh 3/7 and 4/7.
    bank = build_prototypes([7.0, 0.0], [0.0, 14.0], [-1.0, 0.0])
    neck = SampleAmplificationNeck(top_d=2, top_share=1)
    assert neck.compute_corrected_prototype(torch.tensor([[3.0, 4.0]]), bank)[0].tolist() == pytest.approx([3, 8])


@pytest.mark.parametrize(("class_count", "expected"), [(2000, 300), (1000, 300), (100, 30), (15, 5), (10, 3), (2, 1)])
def test_top_share_limits_the_neighbors_in_a_small_bank(class_count, expected):
    assert SampleAmplificationNeck().count_neighbors(class_count) == expected


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("keep_detail", [False, True])
def test_samples_are_uniform_between_feature_and_prototype(draw, keep_detail):
    torch.manual_seed(0)
    f = torch.tensor([[[0.0, 2.0]], [[1.0, 5.0]]]).expand(4000, 2, 1, 2)  # channel means 1 and 3
    neck = SampleAmplificationNeck(num_samples=15, draw=draw, keep_detail=keep_detail)
    neck.set_bank([build_prototypes([11.0, 23.0], [-1.0, -1.0])], shots=5)
    (amplified,) = neck((f,))
    offset = torch.tensor([11.0, 23.0])[:, None, None] - (f.mean((2, 3), keepdim=True) if keep_detail else f)
    fractions = ((amplified - f) / offset).flatten(1)  # (images, channel x position)
    replaced = fractions[fractions.any(1)]
    assert len(replaced) / 4000 == pytest.approx(15 / 20, abs=0.02)
    assert replaced.quantile(torch.linspace(0, 1, 5)).tolist() == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.03)
    assert torch.allclose(replaced[:, 0], replaced[:, 1], atol=1e-5) == (draw != "element")
    assert torch.allclose(replaced[:, 0], replaced[:, 2], atol=1e-5) == (draw == "sample")


@pytest.mark.parametrize("distance", DISTANCES)
def test_is_the_identity_outside_fine_tuning(distance):
    maps = (torch.rand(8, 2, 3, 3),)
    neck = SampleAmplificationNeck(distance=distance)
    assert neck.train()(maps) is maps  # no bank, as in base training
    neck.set_bank([build_prototypes([1.0, 2.0], [2.0, 1.0])], shots=1)
    assert not torch.equal(neck(maps)[0], maps[0])
    assert neck.eval()(maps) is maps
    neck.clear_bank()
    assert neck.train()(maps) is maps
    assert not neck.state_dict()


def test_wrapping_an_fpn_keeps_checkpoints_interchangeable(stock_detector):
    stock = stock_detector("fpn")
    wrapped = stock_detector("fpn", lambda m: setattr(m, "neck", dict(type="SampleAmplificationNeck", neck=m.neck)))
    assert set(wrapped.state_dict()) == set(get_state_dict(wrapped)) == set(stock.state_dict())
    for load in (torch.nn.Module.load_state_dict, load_state_dict):  # torch's and mmengine's
        weight = torch.nn.init.normal_(stock.neck.lateral_convs[0].conv.weight)
        load(wrapped, stock.state_dict(), strict=True)
        assert torch.equal(wrapped.neck.neck.lateral_convs[0].conv.weight, weight)


@pytest.mark.parametrize("kind", ["c4", "fpn"])  # one takes BGR, the other RGB
def test_bank_holds_the_mean_feature_per_directory(stock_detector, tmp_path, kind):
    colors = {"a/1": (250, 10, 10), "a/2": (10, 90, 200), "deeper/b/1": (0, 200, 0)}
    for name, color in colors.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (50, 40), color).save(tmp_path / f"{name}.png")
    detector = stock_detector(kind).eval()
    bgr = [torch.tensor(color[::-1], dtype=torch.uint8)[:, None, None].expand(3, 32, 32) for color in colors.values()]
    mean, std = detector.data_preprocessor.mean, detector.data_preprocessor.std
    inputs = ((torch.stack(bgr) if kind == "c4" else torch.stack(bgr).flip(1)) - mean) / std
    for bank, maps in zip(
        build_bank(detector, list_directory_examples(tmp_path), 32), detector.backbone(inputs), strict=True
    ):
        pooled = maps.mean((2, 3))
        torch.testing.assert_close(bank.means, torch.stack([pooled[:2].mean(0), pooled[2]]))


def test_bank_from_boxes_embeds_only_the_crop(stock_detector, tmp_path):
    image = Image.new("RGB", (60, 40), "blue")
    image.paste("red", (30, 10, 60, 40))
    image.save(tmp_path / "scene.png")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    examples = [Example(tmp_path / "scene.png", 3, (30, 10, 60, 40)), Example(tmp_path / "red.png", 7)]
    (bank,) = build_bank(stock_detector("c4"), examples, 32)
    assert len(bank.means) == 2  # classes without examples are left out
    torch.testing.assert_close(bank.means[0], bank.means[1])


def test_padding_does_not_change_an_amplified_map():
    neck = SampleAmplificationNeck(num_samples=10**6)
    neck.set_bank([build_prototypes([1.0, 0.0], [0.0, 1.0])], shots=1)
    feature_map = torch.tensor([2.0, 1.0])[None, :, None, None].expand(1, 2, 2, 3)
    padded = torch.tensor([0.0, 9.0])[None, :, None, None].repeat(1, 1, 4, 4)
    padded[..., :2, :3] = feature_map
    samples = demo_mm_inputs(1, [[3, 30, 40]])["data_samples"]
    torch.manual_seed(0)
    (expected,) = neck((feature_map,))
    record_valid_ratios(ConfigDict(neck=neck), (torch.zeros(1, 3, 64, 64),), {"data_samples": samples})
    torch.manual_seed(0)
    torch.testing.assert_close(neck((padded,))[0][..., :2, :3], expected)


@pytest.mark.parametrize("distance", DISTANCES)
def test_amplification_on_a_gpu_needs_no_host_sync(distance):
    with simulate_cuda() as device:
        neck = SampleAmplificationNeck(distance=distance)
        neck.set_bank([build_prototypes([1.0, 2.0], [2.0, 1.0]).to(device)], shots=1)
        neck.valid_ratios = [(1, 0.5)] * 4
        feature_maps = (torch.rand(4, 2, 3, 3, device=device),)
        with count_host_syncs() as syncs:
            assert neck(feature_maps)[0].is_cuda
    assert not syncs.total and not syncs.uploads


def test_configure_selects_the_bank_or_removes_the_hook():
    def configure(hook_cfg, neck_type="SampleAmplificationNeck", **stage):
        model = ConfigDict(neck=neck_type and {"type": neck_type})
        return SampleAmplificationHook.configure(ConfigDict(hook_cfg), StageContext(model, **stage))

    base = {"type": "BoxListDataset"}
    assert configure({}, base_dataset=base, cache_dir="cache") == {"bank": base, "cache": "cache"}
    assert configure({"bank": "from_hook"}, base_dataset=base).bank == "from_hook"
    assert configure({"bank": "from_hook"}, bank="from_flag").bank == "from_flag"
    assert configure({}, "FPN") is None and configure({}, None) is None
