"""Claiming the port and checking the TLS files, before minutes go into loading a model."""

import contextlib
import errno
import resource
import socket
import ssl

from mlaserve.models.errors import ConfigError
from mlaserve.server.api.config import HttpConfig

_UNREAD_MILLISECONDS = 120_000  # the kernel drops a connection whose peer takes no data for this long


def claim_port(config: HttpConfig) -> list[socket.socket]:
    """One socket for each of the host's addresses, bound but not yet listening."""
    _check_tls(config)
    with contextlib.suppress(ValueError, OSError):  # some systems report a hard limit that they do not grant
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        addresses = sorted({(family, address) for family, *_, address in found})
        for family, (host, port, *scope) in addresses:
            try:
                shared_port = sockets[0].getsockname()[1] if sockets else port  # port 0 is chosen once
                sockets.append(_bind(family, (host, shared_port, *scope)))
            except OSError as error:  # "localhost" names ::1 even where IPv6 is off
                if not sockets or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {config.host} port {config.port}: {error}") from error
    return sockets


def _bind(family: socket.AddressFamily, address: tuple[object, ...]) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    # Reuse lets a restart pass its predecessor's closed connections. But until somebody listens, it also
    # lets a second server bind the port, so it is the second try, and is switched off again.
    try:
        bound.bind(address)
    except OSError:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return bound


def listen(sockets: list[socket.socket], backlog: int) -> None:
    for bound in sockets:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # connections inherit it, and a restart needs it
        try:
            bound.listen(backlog)
        except OSError as error:
            raise ConfigError(f"cannot listen on port {bound.getsockname()[1]}: {error}") from error


def url_of(sockets: list[socket.socket], config: HttpConfig) -> str:
    host, port = sockets[0].getsockname()[:2]
    scheme = "https" if config.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _check_tls(config: HttpConfig) -> None:
    if not config.ssl_certfile:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs:
            raise ConfigError("the --ssl flags need --ssl-certfile")
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        files = ", ".join(filter(None, [config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs]))
        raise ConfigError(f"cannot use the TLS files {files}: {error}") from error
