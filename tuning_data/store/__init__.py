"""Tokens in memory and on disk."""
