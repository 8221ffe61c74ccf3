"""Networks and their parts. `fsdet_ext.det` and `fsdet_ext.cls` register them."""

from fsdet_ext import compat

compat.install()
