"""The listening socket. It is opened first, so that a port in use costs no wait for a model."""

import errno
import os
import socket

from paceline.errors import PacelineError

BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect while the model loads wait in the backlog, and are then served."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise PacelineError(f"--host {host} is not a known name or address") from None
    # Of a name's addresses, IPv4 is the one that every client tries.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = "stop what is using it, or choose another with --port"
            raise PacelineError(f"port {port} on {host} is in use; {advice}") from None
        reason = os.strerror(error.errno or 0).lower()
        raise PacelineError(
            f"cannot listen on {host} port {port} ({reason}); choose another --host or --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
