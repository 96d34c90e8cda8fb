"""Plumbing that every other package shares: errors, files, hashes, the cache, the terminal."""
