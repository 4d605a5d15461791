"""`tuning-data`, with the standard output of every rank added to `printed.txt`, apart from the errors."""

import os

from tuning_data.cli import main

with open("printed.txt", "a") as printed:
    os.dup2(printed.fileno(), 1)
main()
