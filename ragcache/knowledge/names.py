"""The names by which a knowledge base is known, and the version of all that it stores."""

from ragcache.errors import InputError

FORMAT = 1
DEFAULT_COLLECTION = "ragcache"
MANIFEST_FILE = "ragcache.json"
STATE_FILE = "ragcache.sqlite"
"""Present from the moment a folder is first opened."""


def check_format(found: object, where: object) -> None:
    if found != FORMAT:
        raise InputError(f"{where} has format {found}, and this version reads format {FORMAT}: upgrade ragcache.")
