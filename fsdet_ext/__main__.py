from fsdet_ext.cli import run_process

run_process()
