"""What runs inside an unmodified SGLang server: `ragcache.fusion` and `ragcache.store` behind an adapter."""
