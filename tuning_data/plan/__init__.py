"""Planning on integers only: split, sample, cut, mix and pack."""
