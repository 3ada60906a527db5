"""Caches for nodes with a `CachePolicy`: `cache.base`, `cache.memory` and `cache.sqlite`."""
