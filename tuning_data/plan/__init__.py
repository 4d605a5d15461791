"""Planning decides which tokens make up each training row. It works on integers only, and needs no tokenizer.

The steps are select, cut, mix, pack and batch, with a file for each. `run.py` puts them in order, for whole datasets
and for one buffer of a stream.
"""
