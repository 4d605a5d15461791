"""One task for each kind of training. `task.py` says what a task provides, and each has a file of its own.

To add one, give it a line in the table in `config/stages.py`, and a file of that name here that sets `TASK`.
"""
