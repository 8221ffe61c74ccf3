import pytest
from huggingface_hub import constants

from fsdet_ext.engine import hub
from fsdet_ext.errors import FsdetError

NAME = "resnet18.a1_in1k"


@pytest.fixture
def download_errors(tmp_path, monkeypatch):
    """An empty cache, and a client that raises the errors in the returned list before it succeeds."""
    errors = []

    def download(repository, file_name):
        if constants.HF_HUB_ETAG_TIMEOUT * 1000 >= 2**31:
            raise OverflowError("timeout is too large")
        if errors:
            raise errors.pop(0)
        return str(tmp_path / file_name)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub._download_weights.retry, "sleep", lambda seconds: None)
    return errors


def test_cached_weights_are_used_without_a_request(download_errors, tmp_path):
    repository = tmp_path / f"models--timm--{NAME}"
    cached = repository / "snapshots" / ("a" * 40) / "model.safetensors"
    cached.parent.mkdir(parents=True)
    cached.touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    download_errors += [ConnectionError()] * 3
    assert hub.fetch_hub_weights(NAME) == cached
    assert len(download_errors) == 3


def test_a_first_download_is_retried_a_bounded_number_of_times(download_errors, tmp_path):
    download_errors += [ConnectionError(), TimeoutError()]
    assert hub.fetch_hub_weights(NAME) == tmp_path / "model.safetensors"
    download_errors += [ConnectionError()] * 4
    with pytest.raises(FsdetError, match="ConnectionError"):
        hub.fetch_hub_weights(NAME)
    assert len(download_errors) == 1


def test_a_huge_timeout_does_not_overflow_and_is_restored(download_errors, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert hub.fetch_hub_weights(NAME) == tmp_path / "model.safetensors"
    assert constants.HF_HUB_ETAG_TIMEOUT == 1_500_000_000
