"""Which addresses are this machine's own."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit


def is_loopback(url: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


def follows_environment(url: str) -> bool:
    """Whether to heed proxy settings. Clients hand even a request for 127.0.0.1, key and all, to `HTTP_PROXY`.

    HTTPS heeds them, since httpx ties `SSL_CERT_FILE` to them; a proxy cannot read that traffic.
    """
    return not (url.startswith("http://") and is_loopback(url))
