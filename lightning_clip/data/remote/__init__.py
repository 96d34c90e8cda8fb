"""Fetching files from web servers and object stores into the cache."""
