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
    """httpx's `trust_env`. It would hand even a request for 127.0.0.1, with its key and text, to `HTTP_PROXY`.

    HTTPS keeps it, for `SSL_CERT_FILE`; a proxy cannot read that.
    """
    return not (url.startswith("http://") and is_loopback(url))
