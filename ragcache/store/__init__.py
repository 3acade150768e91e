"""Stored KV: keys, the entry format and the tiers that hold entries."""
