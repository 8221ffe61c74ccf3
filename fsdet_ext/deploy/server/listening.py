"""The server's socket, and uvicorn on it."""

import ipaddress
import socket

import uvicorn
from starlette.types import ASGIApp

from fsdet_ext.errors import FsdetError

_SHUTDOWN_TIMEOUT = 10  # seconds in which open requests may finish


def open_socket(host: str, port: int, has_token: bool) -> socket.socket:
    """Listen on `host`, which must be loopback unless the server has a token. Port 0 selects a free port."""
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(addresses, key=lambda item: item[0] != socket.AF_INET)
        if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
            raise FsdetError(
                f"--host {host} is reachable from other machines, so it needs a token. Set FSDET_TOKEN to a secret."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise FsdetError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a response's body waits 40 ms for an ACK
    return listener


def format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server, whose `run([listener])` serves until SIGINT or SIGTERM. It logs no request."""
    config = uvicorn.Config(
        app, ws="none", log_level="warning", access_log=False, timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT
    )
    return uvicorn.Server(config)
