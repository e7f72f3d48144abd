"""The scheduler and its page allocator, driven by random stop tokens instead of a model."""

import random

import numpy as np
import pytest

from grpo_ext.kernels.kv_cache import PADDING_PAGE, PAGE_SIZE, count_pages
from grpo_ext.kernels.state_cache import EMPTY_SLOT, RESERVED_SLOT_COUNT
from grpo_ext.rollout import Sampling
from grpo_ext.rollout.local.page_allocator import PageAllocator
from grpo_ext.rollout.local.scheduler import Scheduler, count_row_pages


def test_prefixes_share_the_pages_of_their_common_tokens():
    allocator, shared_prefix = PageAllocator(10), list(range(2 * PAGE_SIZE))
    first, second = allocator.allocate_prefix([*shared_prefix, 1]), allocator.allocate_prefix([*shared_prefix, 2])
    assert (first, second) == (([1, 2, 3], 0), ([1, 2, 4], 2 * PAGE_SIZE))
    assert allocator.allocate_prefix(shared_prefix[PAGE_SIZE:]) == ([5], 0)  # the same tokens at other positions
    allocator.release_pages(first[0])
    assert allocator.free_count == 5
    allocator.release_pages(second[0])
    assert allocator.allocate_prefix(shared_prefix)[1] == 0


@pytest.mark.parametrize("seed", range(60))
def test_every_row_finishes_and_reads_only_its_own_tokens(seed):
    """`cache` holds the token in each slot, so a page that is reused too early or never filled shows as a mismatch."""
    rng = random.Random(seed)
    max_tokens, sync_interval, group_size = rng.choice([1, 64, 150, 300]), rng.choice([1, 16]), rng.choice([1, 4])
    shared_prefix = rng.choices(range(2, 9), k=rng.choice([0, 64, 140]))
    prompts = [shared_prefix + rng.choices(range(2, 9), k=rng.choice([1, 2, 65, 200])) for _ in range(6)]
    min_page_count = count_pages(max(map(len, prompts)) - 1) + count_row_pages(max_tokens, sync_interval) + 2
    page_count, max_rows = min_page_count + rng.choice([0, 3, 12, 500]), rng.choice([1, 5, 100])
    scheduler = Scheduler(Sampling(group_size, max_tokens, [1]), page_count, max_rows, sync_interval, 300)
    rows = {
        row: prompt for prompt in prompts for row in scheduler.add_request(prompt, np.ones((group_size, max_tokens)))
    }
    cache = np.full((page_count, PAGE_SIZE), -1)

    def write_tokens(pages, start, tokens):
        slots = np.arange(start, start + len(tokens))
        cache[np.array(pages, dtype=int)[slots // PAGE_SIZE], slots % PAGE_SIZE] = tokens

    while scheduler.waiting or scheduler.running:
        for prefix in scheduler.schedule_rows():
            write_tokens(prefix.pages, prefix.shared_length, prefix.tokens[prefix.shared_length : -1])
        assert 0 < len(scheduler.running) <= max_rows
        ids = [rng.choices(range(1, 200), k=scheduler.count_steps()) for _ in scheduler.running]
        for row, new_ids in zip(scheduler.running, ids, strict=True):
            assert PADDING_PAGE not in row.prefix.pages + row.pages
            write_tokens(row.pages, row.decoded_count, [(rows[row] + row.ids)[-1], *new_ids[:-1]])
        for row in scheduler.running:
            prefix, decoded = cache[row.prefix.pages].ravel(), cache[row.pages].ravel()
            assert [*prefix[: row.prefix.length], *decoded[: row.decoded_count + 1]] == rows[row] + row.ids
        for row in scheduler.record_tokens(ids, ids):
            scheduler.release_row(row)
    assert scheduler.allocator.free_count == page_count - 1
    for row in rows:
        assert row.logps == row.ids
        assert 1 not in row.ids[:-1]
        assert row.ids[-1] == 1 or len(row.ids) == max_tokens


@pytest.mark.parametrize("seed", range(40))
def test_every_turn_starts_from_the_recurrent_state_of_its_own_tokens(seed):
    """`states` holds the tokens that each slot has read, so a slot that is shared or stale shows as a mismatch."""
    rng = random.Random(seed)
    sync_interval, group_size, max_rows = rng.choice([1, 16]), rng.choice([1, 4]), rng.choice([1, 5, 100])
    slot_count, page_count = RESERVED_SLOT_COUNT + rng.choice([2, 3, 7, 40]), rng.choice([9, 14, 500])
    scheduler = Scheduler(Sampling(group_size, 180, [1]), page_count, max_rows, sync_interval, 300, slot_count)
    prompts = [rng.choices(range(2, 4), k=rng.choice([1, 2, 70])) for _ in range(6)]
    contexts = {row: prompt for prompt in prompts for row in scheduler.add_request(prompt, np.ones((group_size, 60)))}
    states, idle_rows = {EMPTY_SLOT: []}, []
    while scheduler.waiting or scheduler.running or idle_rows:
        if idle_rows and (rng.random() < 0.2 or not (scheduler.waiting or scheduler.running)):
            row = idle_rows.pop(rng.randrange(len(idle_rows)))
            if len(row.uniforms) == 180 or rng.random() < 0.2:
                scheduler.release_row(row)
                continue
            contexts[row] = contexts[row] + rng.choices(range(2, 9), k=rng.choice([0, 5]))
            scheduler.resume_row(row, contexts[row], np.ones(len(row.uniforms) + 60))
        if not (scheduler.waiting or scheduler.running):
            continue
        states |= {prefix.state_slot: prefix.tokens[:-1] for prefix in scheduler.schedule_rows() if prefix.length}
        states |= {target: states[source] for source, target in scheduler.state_copies}
        new_ids = [rng.choices(range(1, 60), k=scheduler.count_steps()) for _ in scheduler.running]
        old_counts = {row: len(row.ids) for row in scheduler.running}
        for row, ids in zip(scheduler.running, new_ids, strict=True):
            assert states[row.state_slot] == contexts[row][: -1 - row.count_uncached_tokens()]
            states[row.state_slot], row.decoded_count = contexts[row] + ids[:-1], len(row.tokens)
        idle_rows += scheduler.record_tokens(new_ids, new_ids)
        contexts |= {row: contexts[row] + row.ids[count:] for row, count in old_counts.items()}
    assert sorted(scheduler.free_slots) == list(range(RESERVED_SLOT_COUNT, slot_count))
    assert scheduler.allocator.free_count == page_count - 1


def test_a_waiting_row_is_admitted_as_soon_as_another_finishes():
    scheduler = Scheduler(Sampling(3, 10, [1]), page_count=100, max_rows=2, sync_interval=1, prefill_tokens=100)
    first, second, third = scheduler.add_request([5, 6], np.ones((3, 10)))
    assert len(scheduler.schedule_rows()) == 1
    assert scheduler.running == [first, second]
    scheduler.record_tokens([[1], [7]], [[0.0], [0.0]])
    assert scheduler.schedule_rows() == []  # the group's prefix is still in the cache
    assert scheduler.running == [second, third]
