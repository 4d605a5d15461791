"""Python imports this first in each interpreter that a test starts."""

import gc

# At the usual threshold, a fifth of the time that torch and Transformers take to import goes to collections.
gc.set_threshold(100_000)
