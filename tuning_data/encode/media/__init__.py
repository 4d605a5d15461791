"""Conversations with media. A chat template writes one *placeholder* for each, which the processor replaces.

    rendered   <|user|><image>What is this?<|end|><|assistant|>A heron.<|end|>
    expanded   <|user|><image><image><image><image>What is this?<|end|><|assistant|>A heron.<|end|>

`replacements.py` asks the processor for each *replacement*. Running it on every row would take most of the time, and
nearly every processor goes by size alone, so `known_sizes.py` keeps its answers. `expander.py` applies them, and checks
them against the real media of some rows.
"""
