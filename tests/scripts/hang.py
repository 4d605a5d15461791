"""Handlers for `--import`. Each process that hangs leaves a file named for its id."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tuning_data import register_handler


@register_handler
def hang(row):
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    for pid in (program.pid, os.getpid()):
        Path(f"{pid}.hung").touch()
    re.match("(a+)+b", "a" * 100)  # holds the interpreter's lock, so no other thread could end the process
