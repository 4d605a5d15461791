"""Finding the replies in a conversation's text, under any chat template.

A worked example. Take this row, and a template that writes ChatML:

    [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "Four."}]

1. Its *shape* is what is left without the free text: `("user", "assistant")`. All that follows is done once for each
   shape, and not for each row.
2. The *skeleton* (`skeleton.py`) is a conversation of that shape with a placeholder for each text. Rendered, it is

       <|im_start|>user\\nZq0qZ<|im_end|>\\n<|im_start|>assistant\\nZq1qZ<|im_end|>\\n

3. Placeholders are easy to find. `replies.py` widens the reply's to the left as far as the generation prompt ends, and
   to the right through the template's closer, which `turns.py` has learnt. That gives `Zq1qZ<|im_end|>`.
4. The *markers* are the template's own tags, here the four `<|im_...|>`. A `ReplyMap` states the reply by them: it
   starts 22 characters after the third marker starts, and ends 10 after the fourth starts.
5. `encoder.py` renders the real row. If its markers are the same and in the same order, the same distances give
   `Four.<|im_end|>`. If they are not, the row is a bad row: nothing is guessed.

Where the template only copies the texts (`template_watcher.py` finds that out), step 5 needs no rendering. The texts
are put into the skeleton's holes, which is a *stencil* (`stencil.py`).

`quirks.py`, `tool_results.py` and `other_keys.py` come before all of this. They put messages into the form that the
template reads.
"""
