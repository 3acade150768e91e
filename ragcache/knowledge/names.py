"""The files by which a knowledge base's folder is known."""

MANIFEST_FILE = "ragcache.json"
STATE_FILE = "ragcache.sqlite"
"""Present from the moment a folder is first opened."""
