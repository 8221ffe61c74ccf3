"""Requests to the one Label Studio address that the user gave. No request, and so no token, goes anywhere else."""

import base64
import json
from collections.abc import Iterator
from http import HTTPStatus
from itertools import count
from typing import Any

import httpx2

from fsdet_ext.errors import FsdetError

_TIMEOUT = 30  # seconds
_MAX_REDIRECTS = 5
_PAGE_SIZE = 100
_STORAGE_SCHEMES = ("s3", "gs", "azure-blob")
_TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"


class LabelStudioClient:
    """Thread-safe. Every method raises FsdetError on failure.

    Args:
        token: A personal access token or a legacy token. By default, the one from `offer_token`.
        max_response_bytes: The size limit of an image or an API response.
    """

    def __init__(self, url: str, token: str | None, max_response_bytes: int) -> None:
        self.url = _parse_address(url)
        self._configured_token = token
        self._offered_token: str | None = None
        self._access_token: str | None = None
        self._max_response_bytes = max_response_bytes
        self._http = httpx2.Client(timeout=_TIMEOUT, trust_env=False)  # a proxy would see the token

    def close(self) -> None:
        self._http.close()

    def offer_token(self, token: str) -> None:
        """Keep the legacy token that Label Studio sends to `/setup`, for when no token is configured."""
        self._offered_token = token

    def fetch_image(self, location: str, task_id: int) -> bytes:
        """Return the file that a task's data names."""
        try:
            return self._get(self._resolve_location(location, task_id))
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise FsdetError("Its image is not a valid URL.") from error

    def fetch_project(self, project_id: int) -> Any:
        return _parse_json(self._get(self.url.join(f"api/projects/{project_id}/")))

    def fetch_tasks(self, project_id: int) -> Iterator[Any]:
        """Yield every task of a project, with its annotations."""
        # No `include` parameter: it would also remove the fields of the annotations.
        path = f"api/tasks/?project={project_id}&fields=all&resolve_uri=false&page_size={_PAGE_SIZE}"
        for page_number in count(1):
            page = _parse_json(self._get(self.url.join(f"{path}&page={page_number}")))
            try:
                yield from page["tasks"]
                if page_number * _PAGE_SIZE >= page["total"]:
                    return
            except (KeyError, TypeError) as error:
                raise FsdetError(f"Label Studio's list of tasks has an unknown format ({error!r}).") from error

    def _resolve_location(self, location: str, task_id: int) -> httpx2.URL:
        if location.partition("://")[0] in _STORAGE_SCHEMES:
            file_uri = base64.urlsafe_b64encode(location.encode()).decode()
            return self.url.join(f"tasks/{task_id}/resolve/").copy_set_param("fileuri", file_uri)
        if location.startswith("upload/"):
            return self.url.join(f"data/{location}")
        if location.startswith("/data/"):  # without the path prefix under which Label Studio may be hosted
            return self.url.join(location[1:])
        return self.url.join(location)

    def _get(self, url: httpx2.URL) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            self._check_address(url)
            response, content = self._send("GET", url, headers=self._get_authorization())
            if response.status_code == HTTPStatus.UNAUTHORIZED and self._access_token:
                self._access_token = None  # it expires after five minutes
                response, content = self._send("GET", url, headers=self._get_authorization())
            if response.next_request is None:
                _check_status(response)
                return content
            url = response.next_request.url
        raise FsdetError(f"Label Studio redirected the request more than {_MAX_REDIRECTS} times.")

    def _check_address(self, url: httpx2.URL) -> None:
        is_same_origin = (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)
        is_inside_prefix = url.path.startswith(self.url.path) and ".." not in url.path.split("/")
        if url.userinfo or not (is_same_origin and is_inside_prefix):
            raise FsdetError(
                f"{_describe_url(url)} is not under --label-studio {self.url}, the only address that is contacted. "
                "Upload the images to Label Studio, or use a storage that it proxies."
            )

    def _get_authorization(self) -> dict[str, str]:
        token = self._configured_token or self._offered_token
        if not token:
            return {}
        if token.count(".") != 2:
            return {"Authorization": f"Token {token}"}
        # A personal access token is a JWT refresh token, which is exchanged for short-lived access tokens.
        access_token = self._access_token
        if access_token is None:
            response, content = self._send("POST", self.url.join("api/token/refresh/"), json={"refresh": token})
            _check_status(response)
            tokens = _parse_json(content)
            access_token = self._access_token = str(tokens.get("access")) if isinstance(tokens, dict) else ""
        return {"Authorization": f"Bearer {access_token}"}

    def _send(self, method: str, url: httpx2.URL, **arguments: Any) -> tuple[httpx2.Response, bytes]:
        content = bytearray()
        try:
            with self._http.stream(method, url, **arguments) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > self._max_response_bytes:
                        limit = f"{self._max_response_bytes / 2**20:g} MiB"
                        raise FsdetError(f"{_describe_url(url)} is over the limit of {limit} (--max-body-mb).")
        except httpx2.LocalProtocolError:  # its message would repeat the header
            raise FsdetError(f"The token is not a valid HTTP header value. Check {_TOKEN_VARIABLE}.") from None
        except httpx2.HTTPError as error:
            raise FsdetError(f"The request to Label Studio at {self.url} failed ({error!r}).") from error
        return response, bytes(content)


def _parse_address(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise FsdetError(
            "--label-studio must be an address such as http://localhost:8080, without credentials or a query."
        )
    return url.copy_with(path=url.path.rstrip("/") + "/")


def _describe_url(url: httpx2.URL) -> str:
    """Omit the parts that may hold a password or a signature, and quote the rest for a log."""
    return repr(str(url.copy_with(userinfo=b"", query=None, fragment=None))[:200])


def _check_status(response: httpx2.Response) -> None:
    if response.status_code == HTTPStatus.OK:
        return
    message = f"Label Studio returned status {response.status_code} for {_describe_url(response.url)}."
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        message += f" Set {_TOKEN_VARIABLE} to a token from its Account & Settings page."
    raise FsdetError(message)


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FsdetError("The response from --label-studio is not JSON. Check the address.") from error
