"""The same as `fsdet train`."""

import sys

from fsdet_ext.cli import run_process

if __name__ == "__main__":
    run_process(["train", *sys.argv[1:]])
