"""What the server behind `Fork` imports once, so that no fork has to."""

import gc

import tests.processes  # noqa: F401
import tuning_data.module  # noqa: F401

gc.freeze()  # or each fork's collections would walk, and so copy, all of it
