"""Indexed and streamed datasets, and what each trainer needs."""
