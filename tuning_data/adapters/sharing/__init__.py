"""`share_prefixes`: a stock model computes each distinct prefix once, and no padding.

1. A batch becomes a *prefix tree*: one line of tokens (`plan/prefix_tree.py` has a worked example). In sft and pt the
   collator makes it. The other trainers make padded batches, so there a hook *folds* the batch into a tree on its way
   into the model, and another unfolds the result (`folding.py`). `scoring.py` spares the output layer the padding.
2. While a module of the model is given a tree, hooks point its config at our attention function (`hooks.py`).
3. That function cuts the line into *blocks* (`blocks.py`), and gives each, with the keys of its ancestors, to the
   model's own attention (`attention.py`).

Before the first step, `callback.py` has `check.py` refuse what this cannot reproduce, and `trial.py` try it on the
model. Then it adds the hooks.
"""
