"""The addresses of cameras and network streams, and their names without credentials."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fsdet_ext.errors import FsdetError

CAMERA_SCHEME = "camera"
DEFAULT_RECONNECT_TIMEOUT = 300.0  # in seconds; longer than a camera takes to reboot
_URL_SCHEMES = "rtsp", "rtsps", "http", "https"

_CAMERA_PATTERN = re.compile(r"(?:/dev/video)?([0-9]{1,3})")
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"  # one letter is a Windows drive
_URL_PATTERN = re.compile(rf"({_SCHEME}):/+(.*)", re.DOTALL)  # `Path` reduces "//" to "/"
_MALFORMED_URL_PATTERN = re.compile(r"[^/\\:]{2,}:.*@|.*://", re.DOTALL)  # no scheme, or a prefix such as source=
# Some cameras take their parameters in the path, as in /user=admin&password=secret.
_PARAMETERS_PATTERN = re.compile(r"[?#=;&].*", re.DOTALL)


@dataclass(frozen=True)
class LiveAddress:
    """A camera or a network stream. Only `location`, the camera index or the whole URL, may hold credentials.

    `name` is for messages and records, and is also the result of `str`.
    """

    scheme: str
    name: str
    location: str = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def file_stem(self) -> str:
        return f"camera{self.location}" if self.scheme == CAMERA_SCHEME else self.scheme


def parse_source(source: int | str | os.PathLike[str]) -> Path | LiveAddress:
    """Return the address that a camera index or a URL stands for, and otherwise a path.

    A string that names an existing file or directory is a path, such as a directory named 0.
    """
    if isinstance(source, int):
        if isinstance(source, bool) or source < 0:
            raise FsdetError(f"A camera index must be an integer from 0, not {source!r}.")
        return _build_camera_address(source)
    text = os.fspath(source)
    if os.path.isfile(text) or os.path.isdir(text):  # noqa: PTH112, PTH113 (`Path` raises for a long URL before 3.14)
        return Path(text)
    if isinstance(source, str) and (match := _CAMERA_PATTERN.fullmatch(text)):
        return _build_camera_address(int(match[1]))
    if match := _URL_PATTERN.fullmatch(text.strip()):
        return _parse_url(match[1].lower(), match[2])
    if _MALFORMED_URL_PATTERN.match(text):
        raise FsdetError("An input is not a file, and resembles a URL. A URL must start with rtsp:// or http://.")
    return Path(text)


def _build_camera_address(index: int) -> LiveAddress:
    return LiveAddress(CAMERA_SCHEME, f"{CAMERA_SCHEME}:{index}", str(index))


def _parse_url(scheme: str, remainder: str) -> LiveAddress:
    """No message quotes `remainder`: in a malformed URL, any part of it may be the password."""
    if scheme not in _URL_SCHEMES:
        raise FsdetError(f"{scheme}:// URLs are not supported. The supported schemes are {', '.join(_URL_SCHEMES)}.")
    authority = re.split(r"[/?#]", remainder, maxsplit=1)[0]
    resource = remainder.removeprefix(authority)
    host = authority.rpartition("@")[2]
    if (
        "@" in resource
        or not remainder.isprintable()
        or not re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(:[0-9]{1,5})?", host)
    ):
        raise FsdetError(
            f"The {scheme}:// URL does not have the form {scheme}://USER:PASSWORD@HOST:PORT/PATH. "
            "In a password or a query, write @ as %40, / as %2F, ? as %3F and # as %23."
        )
    return LiveAddress(scheme, f"{scheme}://{host}{_PARAMETERS_PATTERN.sub('', resource)}", f"{scheme}://{remainder}")
