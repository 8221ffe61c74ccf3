"""Fetches timm's pretrained weights from the Hugging Face hub. Cached weights are used without any request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from fsdet_ext.errors import FsdetError

WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
MAX_ATTEMPTS = 3
MAX_TIMEOUT_SECONDS = 3600

_download_lock = threading.Lock()


def fetch_hub_weights(name: str) -> Path:
    """Return the local file of the timm weights `name`, downloading it on first use."""
    repository = f"timm/{name}"
    for file_name in WEIGHT_FILE_NAMES:
        cached_path = try_to_load_from_cache(repository, file_name)
        if isinstance(cached_path, str):
            return Path(cached_path)
    try:
        with _download_lock, _limit_timeouts():
            return _download_weights(repository)
    except Exception as error:  # the hub client has no common base class for its network errors
        raise FsdetError(
            f"Could not download the pretrained weights {name} ({type(error).__name__}). Check the network, or "
            f"fetch model.safetensors from https://huggingface.co/{repository} and pass its path as `weights`."
        ) from error


def _is_transient(error: BaseException) -> bool:
    is_permanent = constants.HF_HUB_OFFLINE or isinstance(error, RemoteEntryNotFoundError | RepositoryNotFoundError)
    return isinstance(error, Exception) and not is_permanent


@retry(
    retry=retry_if_exception(_is_transient),
    stop=stop_after_attempt(MAX_ATTEMPTS),
    wait=wait_exponential(),
    reraise=True,
)
def _download_weights(repository: str) -> Path:
    preferred_name, fallback_name = WEIGHT_FILE_NAMES
    try:
        return Path(hf_hub_download(repository, preferred_name))
    except RemoteEntryNotFoundError:
        return Path(hf_hub_download(repository, fallback_name))


@contextmanager
def _limit_timeouts() -> Iterator[None]:
    """httpcore2 passes the timeout to `select`, which overflows above 24 days. The environment overrides arguments."""
    names = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"
    timeouts = {name: min(getattr(constants, name), MAX_TIMEOUT_SECONDS) for name in names}
    with mock.patch.dict(vars(constants), timeouts):
        yield
