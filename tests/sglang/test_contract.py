"""The embedded backend's contract suite, on a real SGLang server."""

from tests.contract.test_backend import *  # noqa: F403
