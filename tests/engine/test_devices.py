import copy

import mmengine.device
import pytest
import torch
from torchvision.ops import nms

from fsdet_ext.engine.precision import get_default_device, use_device
from fsdet_ext.errors import FsdetError
from tests.plugins.devices import count_host_syncs, simulate_cuda


def test_use_device_overrides_the_default_of_this_package_and_of_mmengine():
    with simulate_cuda():
        with use_device("cpu"), use_device(None):
            assert get_default_device().type == mmengine.device.get_device() == "cpu"
        with use_device("cuda:1"):
            assert get_default_device() == torch.device("cuda:1")
        assert get_default_device().type == mmengine.device.get_device() == "cuda"
    assert get_default_device().type == mmengine.device.get_device() == "cpu"


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "Invalid"), ("", "Invalid"), ("cuda:7", "not available"), ("meta", "not available")]
)
def test_use_device_rejects_an_invalid_or_unavailable_device(device, message):
    with pytest.raises(FsdetError, match=message), use_device(device):
        pass


def test_simulated_cuda_trains_a_model_and_rejects_host_tensors():
    with simulate_cuda() as device:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)).to(device)
        images = torch.rand(2, 3, 4, 4, device=device)
        copy.deepcopy(model)(images)
        model(images).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        assert model[0].weight.grad.is_cuda
        assert (images[torch.tensor([0])] * torch.tensor(2.0)).device == device
        assert images.cpu().numpy().shape == (2, 3, 4, 4)
        with pytest.raises(RuntimeError, match="same device"):
            model(images.cpu())
        with pytest.raises(RuntimeError, match="same device"):
            torch.arange(2)[images[:, 0, 0, 0] > 0]
        with pytest.raises(TypeError, match="numpy"):
            images.numpy()


def run_six_syncs(scores):
    scores.sum().item()
    bool(scores[0])
    scores[scores > 0.5]
    scores.cpu().numpy()
    torch.where(scores > 0.5)
    nms(scores.new_ones(4, 4), scores, 0.5)
    scores[scores > 0.5] = 0
    torch.where(scores > 0.5, scores, 0)[scores.topk(2).indices]


def test_count_host_syncs_reports_each_call_site():
    with count_host_syncs() as syncs:
        run_six_syncs(torch.rand(4))
    assert syncs.total == len(syncs.sites) == 6, syncs
    with simulate_cuda(), count_host_syncs() as syncs:
        run_six_syncs(torch.rand(4))
        run_six_syncs(torch.rand(4).cuda())
    assert syncs.total == 6, syncs
    assert syncs.uploads.total() == 1
