import copy
import itertools
import mmap
import pickle
import random
import sys
import time

import pytest
import torch

from sparseconv.backends import cpu_memory
from sparseconv.backends.cpu_memory import LEAST_BYTES, Pool

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs given-back pages to be zeros")


def marked(pool, size):
    block = pool.empty((size,), torch.uint8)
    block[:: mmap.PAGESIZE] = 7
    return block


def held(pool):
    """The bytes of marked pages that the system has not taken back."""
    return mmap.PAGESIZE * sum(arena.memory[:: mmap.PAGESIZE].count(7) for arena in pool._arenas)


def test_memory_is_reused_only_once_its_last_view_is_gone():
    pool, shape = Pool(), (LEAST_BYTES, 3)
    view = pool.empty(shape, torch.float32).fill_(7)[:5]
    address = view.data_ptr()
    other = pool.empty(shape, torch.float32).zero_()
    assert other.data_ptr() != address
    assert (view == 7).all()
    del view
    assert pool.empty(shape, torch.int32).data_ptr() == address


def test_its_tensors_are_ordinary_ones():
    x = Pool().empty((LEAST_BYTES // 8, 5), torch.bfloat16).fill_(2)
    assert x.is_contiguous()
    assert x._base is None
    for same in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.share_memory_()):
        assert same.shape == (LEAST_BYTES // 8, 5)
        assert (same == 2).all()


def test_small_blocks_join_to_serve_a_large_one_and_the_reverse():
    pool = Pool()
    small = [marked(pool, 2 * LEAST_BYTES) for _ in range(8)]
    random.Random(0).shuffle(small)
    small.clear()
    assert (pool.empty((16 * LEAST_BYTES,), torch.uint8)[:: mmap.PAGESIZE] == 7).all()
    small = [marked(pool, LEAST_BYTES) for _ in range(16)]
    assert held(pool) == sum(map(len, small))


def test_it_holds_about_what_was_in_use_at_once_and_live_tensors_stay_whole(monkeypatch):
    monkeypatch.setattr(cpu_memory, "_PATIENCE", 16)
    pool, live, most, chance = Pool(), [], 0, random.Random(0)
    for _ in range(300):
        live = [x for x in live if chance.random() < 0.8]
        live.append(marked(pool, chance.randrange(LEAST_BYTES, 60 * LEAST_BYTES)))
        most = max(most, sum(map(len, live)))
        spans = sorted((x.data_ptr(), x.data_ptr() + len(x)) for x in live)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert all((x[:: mmap.PAGESIZE] == 7).all() for x in live)
        assert held(pool) <= 1.5 * most


def test_ever_larger_requests_leave_nothing_behind():
    pool = Pool()
    for size in (60, 200, 300):
        marked(pool, size * LEAST_BYTES)
        assert held(pool) == size * LEAST_BYTES


@on_linux
def test_memory_that_nothing_needs_is_given_back_in_time():
    pool = Pool()
    marked(pool, 100 * LEAST_BYTES)
    for _ in range(2 * cpu_memory._PATIENCE):
        pool.empty((LEAST_BYTES,), torch.uint8)
    assert held(pool) == LEAST_BYTES


@on_linux
def test_an_idle_pool_keeps_only_what_is_in_use_and_then_ends_its_thread(monkeypatch):
    monkeypatch.setattr(cpu_memory, "_IDLE_SECONDS", 0.01)
    pool = Pool()
    for _ in range(2):
        blocks = [marked(pool, size * LEAST_BYTES) for size in (8, 2, 8)]
        kept = blocks[1]
        del blocks
        watcher, deadline = pool._watcher, time.monotonic() + 60
        while held(pool) > 2 * LEAST_BYTES and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (kept[:: mmap.PAGESIZE] == 7).all()
        assert held(pool) == 2 * LEAST_BYTES
        del kept
        watcher.join(60)
        assert not watcher.is_alive()
        assert not pool._arenas


def test_where_address_space_is_short_it_maps_only_what_is_asked(monkeypatch):
    class Limited(mmap.mmap):
        def __new__(cls, file, size, **options):
            if size > 4 * LEAST_BYTES:
                raise OSError("Cannot allocate memory")
            return super().__new__(cls, file, size, **options)

    monkeypatch.setattr(mmap, "mmap", Limited)
    pool = Pool()
    assert len(marked(pool, 3 * LEAST_BYTES)) == held(pool) == 3 * LEAST_BYTES


def test_too_large_a_request_is_torchs_error_and_the_next_works():
    pool = Pool()
    with pytest.raises(RuntimeError, match="allocate"):
        pool.empty((2**60,), torch.uint8)
    assert len(pool.empty((LEAST_BYTES,), torch.uint8)) == LEAST_BYTES
