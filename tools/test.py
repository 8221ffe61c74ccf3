"""The same as `fsdet test`."""

import sys

from fsdet_ext.cli import run_process

if __name__ == "__main__":
    run_process(["test", *sys.argv[1:]])
