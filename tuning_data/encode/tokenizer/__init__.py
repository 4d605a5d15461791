"""Texts to token ids: the user's tokenizer, and faster encoders that are checked against it."""
