"""Runs a task over whole datasets: tokenize them into the cache, plan their rows, and save those if asked.

`prepare.py` is the way in.
"""
