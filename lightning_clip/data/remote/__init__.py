"""Fetching shards, tables and known datasets into the cache."""
