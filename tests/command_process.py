"""Runs `fsdet` for test_faults.py, in a fork of a process that has imported the package."""

import os
import resource
import signal
import sys

from fsdet_ext.cli import main

arguments, environment, log_path, max_file_size = globals()["TASK"]
os.environ.update(environment)
signal.signal(signal.SIGINT, signal.default_int_handler)
for stream in (sys.stdout, sys.stderr):
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
if max_file_size:
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
sys.exit(main(list(map(str, arguments))))
