"""glibc returns each large freed tensor to the kernel, which must zero the pages again for the next allocation.

Remove when PyTorch keeps a pool of CPU memory, as it does on a GPU.
"""

import ctypes
import platform

# Parameter numbers of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_MMAP_THRESHOLD = 32 << 20  # glibc's limit, in bytes
_NEVER_TRIM = -1


def keep_freed_memory() -> None:
    """Affects the whole process, so only the command line calls it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
