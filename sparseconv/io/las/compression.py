"""The back end that packs and unpacks LAZ."""

from __future__ import annotations

import multiprocessing
import os
import sys

import laspy

from sparseconv.io.libraries import FIRST_PROCESS


def laz_backend() -> laspy.LazBackend:
    """The parallel one, except in a process that may have been forked.

    It keeps a pool of threads for the life of the process. A forked child inherits the pool without
    its threads, and would wait for them for ever.
    """
    forked = os.getpid() != FIRST_PROCESS or _is_forked_worker()
    return laspy.LazBackend.Lazrs if forked else laspy.LazBackend.LazrsParallel


def _is_forked_worker() -> bool:
    """Its parent may have used laspy itself, before anyone imported this module."""
    if sys.platform == "win32" or multiprocessing.parent_process() is None:
        return False
    return "--multiprocessing-fork" not in sys.orig_argv  # despite its name, the mark of "spawn"
