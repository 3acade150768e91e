"""The HTTP API and the web page."""

from ragcache_app.server.running import Server, bind

__all__ = ["Server", "bind"]
