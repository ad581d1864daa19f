import copy
import itertools
import pickle
import random
import time

import pytest
import torch

from sparseconv.backends import cpu_memory
from sparseconv.backends.cpu_memory import LEAST_BYTES, Pool


def held(pool):
    return pool._in_use + sum(map(len, pool._free))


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


def test_it_holds_no_more_than_was_in_use_at_once_and_live_tensors_never_overlap():
    pool, live, most, chance = Pool(), [], 0, random.Random(0)
    for _ in range(300):
        live = [x for x in live if chance.random() < 0.8]
        live.append(pool.empty((chance.randrange(1, 40) * LEAST_BYTES,), torch.uint8))
        most = max(most, pool._in_use)
        assert held(pool) <= most
        spans = sorted((x.data_ptr(), x.data_ptr() + len(x)) for x in live)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))


def test_a_block_that_nothing_needs_is_dropped_in_time():
    pool = Pool()
    pool.empty((100 * LEAST_BYTES,), torch.uint8), pool.empty((LEAST_BYTES,), torch.uint8)
    for _ in range(5000):
        pool.empty((LEAST_BYTES,), torch.uint8)
    assert held(pool) <= 2 * LEAST_BYTES


def test_an_idle_pool_keeps_only_what_is_in_use_and_then_ends_its_thread(monkeypatch):
    monkeypatch.setattr(cpu_memory, "_IDLE_SECONDS", 0.01)
    pool = Pool()
    for _ in range(2):
        kept = pool.empty((2 * LEAST_BYTES,), torch.uint8).fill_(7)
        pool.empty((8 * LEAST_BYTES,), torch.uint8)
        watcher, deadline = pool._watcher, time.monotonic() + 60
        while held(pool) > 2 * LEAST_BYTES and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (kept == 7).all()
        assert held(pool) <= 2 * LEAST_BYTES
        del kept
        watcher.join(60)
        assert not watcher.is_alive()
        assert held(pool) == 0


def test_too_large_a_request_is_torchs_error_and_the_next_works():
    pool = Pool()
    with pytest.raises(RuntimeError, match="allocate"):
        pool.empty((2**60,), torch.uint8)
    assert len(pool.empty((LEAST_BYTES,), torch.uint8)) == LEAST_BYTES
