"""Runs a grid of experiments and tabulates the results. The caller supplies the command that runs one."""
