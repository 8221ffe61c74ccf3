"""Pipeline transforms."""

from fsdet_ext import compat

compat.install()
