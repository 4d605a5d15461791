"""All that knows Trainer, Accelerate, a model, or how `datasets` serves rows.

`serving.py` makes the datasets and the collator. `trainer_kwargs.py` adds what a stock trainer needs, and `loaders.py`
what a plain loop does.
"""
