"""Files to documents, and folders kept in step with a knowledge base."""

from ragcache_ingest.readers import MAX_FILE_BYTES, UnreadableFileError, read_file
from ragcache_ingest.report import SyncReport
from ragcache_ingest.sync import FolderSync
from ragcache_ingest.watch import watch

__all__ = ["MAX_FILE_BYTES", "FolderSync", "SyncReport", "UnreadableFileError", "read_file", "watch"]
