"""The decode scheduler: admission, page allocation and preemption. It runs on the host and holds no tensor."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from grpo_ext.kernels.kv_cache import count_pages
from grpo_ext.kernels.state_cache import EMPTY_SLOT, PADDING_SLOT, RESERVED_SLOT_COUNT
from grpo_ext.rollout.interface import Sampling
from grpo_ext.rollout.local.page_allocator import PageAllocator


@dataclass(eq=False)
class Prefix:
    """A context that is prefilled once for all its rows. Its last token is not cached; each row decodes it first."""

    tokens: list[int]
    row_count: int  # of unfinished rows that use it
    pages: list[int] | None = None  # None while it is not in the cache
    shared_length: int = 0  # leading tokens that another prefix writes to the cache
    # A model with recurrent layers has their states after the cached tokens in this slot, until every row has started.
    state_slot: int = PADDING_SLOT
    started_count: int = 0  # of the unfinished rows, those that have a slot of their own

    @property
    def unstarted_count(self) -> int:
        return self.row_count - self.started_count

    @property
    def length(self) -> int:
        return len(self.tokens) - 1


@dataclass(eq=False)
class Row:
    prefix: Prefix
    uniforms: np.ndarray  # one random number for each token that it may sample, which makes their count its limit
    ids: list[int] = field(default_factory=list)  # the sampled tokens of all its turns
    logps: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # after the prefix, both sampled and from an environment
    pages: list[int] = field(default_factory=list)  # after those of the prefix
    decoded_count: int = 0  # tokens in `pages`, from the prefix's last token on
    state_slot: int = PADDING_SLOT  # of the recurrent states after those tokens, once the row has started
    turn_start: int = 0  # the index in `ids` at which its current turn starts

    def count_remaining_tokens(self) -> int:
        return len(self.uniforms) - len(self.ids)

    def count_uncached_tokens(self) -> int:
        """Return how many tokens must be written to `pages` before the last one can be decoded."""
        return len(self.tokens) - self.decoded_count

    def list_pages(self) -> list[int]:
        return (self.prefix.pages or []) + self.pages


def count_row_pages(remaining_tokens: int, sync_interval: int) -> int:
    """Return the pages that a row's `remaining_tokens` can take. It may decode past its end until the next sync."""
    return count_pages(remaining_tokens + sync_interval - 1)


class Scheduler:
    """Decides which rows decode next.

    Call `schedule_rows`, prefill its result, make `state_copies`, cache the uncached tokens of `running`, decode those
    rows for `count_steps()` steps, and call `record_tokens`. Pass each row that has ended to `resume_row` or
    `release_row`. `page_count` must cover the longest row. `prefill_tokens` is how many tokens make an efficient
    prefill pass. `slot_count` is 0 for a model with no recurrent layer, and otherwise leaves at least two free slots.
    """

    def __init__(
        self,
        sampling: Sampling,
        page_count: int,
        max_rows: int,
        sync_interval: int,
        prefill_tokens: int,
        slot_count: int = 0,
    ) -> None:
        self._has_states, self.free_slots = slot_count > 0, list(reversed(range(RESERVED_SLOT_COUNT, slot_count)))
        self.state_copies: list[tuple[int, int]] = []  # from a prefix's slot to that of a row which starts now
        self.allocator = PageAllocator(page_count)
        self.max_rows, self.sync_interval, self.prefill_tokens = max_rows, sync_interval, prefill_tokens
        self.stop_ids, self._stop_matcher = frozenset(sampling.stop_ids), sampling.stop_matcher
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []  # oldest first
        self._cached_prefixes: dict[Prefix, None] = {}  # an ordered set
        self._idle_rows: dict[Row, None] = {}  # the rows that hold pages between two turns, oldest first

    def add_request(self, prompt: list[int], uniforms: Sequence[np.ndarray]) -> list[Row]:
        """Queue a group of `prompt`, with one row for each row of `uniforms`."""
        prefix = Prefix(prompt, len(uniforms))
        rows = [Row(prefix, row_uniforms) for row_uniforms in uniforms]
        self.waiting += rows
        return rows

    def resume_row(self, row: Row, context: list[int], uniforms: np.ndarray) -> None:
        """Queue the next turn of `row`, ahead of the rows that have not started. `context` extends its tokens."""
        row.uniforms, row.turn_start = uniforms, len(row.ids)
        if row in self._idle_rows:
            row.tokens = context[len(row.prefix.tokens) :]
        else:
            row.prefix = Prefix(context, 1)
        self.waiting.appendleft(row)

    def release_row(self, row: Row) -> None:
        self._idle_rows.pop(row, None)
        self.allocator.release_pages(row.pages)
        row.pages = []
        self._release_slot(row)
        row.prefix.row_count -= 1
        if not row.prefix.row_count and row.prefix.pages is not None:
            self._evict_prefix(row.prefix)

    def schedule_rows(self) -> list[Prefix]:
        """Give the running rows pages for the next steps, and admit waiting rows. Returns the prefixes to prefill."""
        self.state_copies = []
        for index, row in enumerate(self.running):
            while index < len(self.running) and self._count_missing_pages(row) > self.allocator.free_count:
                if not (self._evict_idle_prefixes() or self._evict_idle_row()):
                    self.waiting.appendleft(self.running.pop())
                    self._preempt_row(self.waiting[0])
            if index < len(self.running):
                self._allocate_missing_pages(row)
        return self._admit_rows() if self.waiting and len(self.running) < self.max_rows else []

    def count_steps(self) -> int:
        """Return how many steps to decode before the next `record_tokens`."""
        return min(self.sync_interval, max(row.count_remaining_tokens() for row in self.running))

    def record_tokens(self, ids: Sequence[list[int]], logps: Sequence[list[float]]) -> list[Row]:
        """Append each running row's new `ids` and `logps` up to the end of its turn, and return the rows that ended."""
        unfinished, ended = [], []
        for row, new_ids, new_logps in zip(self.running, ids, logps, strict=True):
            count = min(len(new_ids), row.count_remaining_tokens())
            if not self.stop_ids.isdisjoint(new_ids):
                count = min(count, next(index + 1 for index, token in enumerate(new_ids) if token in self.stop_ids))
            stop_count = self._count_tokens_to_stop_string(row, new_ids[:count])
            count = stop_count or count
            row.ids += new_ids[:count]
            row.tokens += new_ids[:count]
            row.logps += new_logps[:count]
            row.decoded_count += count
            if stop_count or row.ids[-1] in self.stop_ids or not row.count_remaining_tokens():
                self._idle_rows[row] = None
                ended.append(row)
                if self._has_states and count < len(new_ids):  # its states include tokens after the end of its turn
                    self._preempt_row(row)
            else:
                unfinished.append(row)
        self.running = unfinished
        return ended

    def _count_tokens_to_stop_string(self, row: Row, new_ids: list[int]) -> int | None:
        """Return how many of `new_ids` complete a stop string in `row`'s turn, or None if they complete none."""
        if (matcher := self._stop_matcher) is None:
            return None
        recent_ids = row.ids[max(len(row.ids) - matcher.window_size, row.turn_start) :]
        end = matcher.find_end(recent_ids + new_ids, len(recent_ids))
        return end and end - len(recent_ids)

    def _admit_rows(self) -> list[Prefix]:
        """Admit rows while half of the pages that the running rows could still need stay free."""
        new_prefixes, reserved_pages = list[Prefix](), sum(map(self._count_reserved_pages, self.running))
        while self.waiting and len(self.running) < self.max_rows:
            row = self.waiting[0]
            if not self._can_admit(row, reserved_pages):
                if self.running:
                    break
                self._evict_idle_prefixes()
                while not self._can_admit(row, reserved_pages) and self._evict_idle_row():
                    self._evict_idle_prefixes()
            if row.prefix.pages is None:
                new_prefixes.append(self._cache_prefix(row.prefix))
            if self._has_states and row.state_slot == PADDING_SLOT:
                self._fork_state(row)
            self._allocate_missing_pages(row)
            self._idle_rows.pop(row, None)
            self.running.append(self.waiting.popleft())
            reserved_pages += self._count_reserved_pages(row)
        if new_prefixes:
            self._fill_prefill_pass(new_prefixes, reserved_pages)
        return new_prefixes

    def _fill_prefill_pass(self, prefixes: list[Prefix], reserved_pages: float) -> None:
        """Extend `prefixes` with those of waiting rows, since one pass for each admitted group would be slow."""
        token_count = sum(prefix.length - prefix.shared_length for prefix in prefixes)
        for row in self.waiting:
            has_free_pages = reserved_pages + count_pages(row.prefix.length) <= self.allocator.free_count
            if token_count >= self.prefill_tokens or len(prefixes) >= self.max_rows or not has_free_pages:
                break
            if self._has_states and len(self.free_slots) <= self.max_rows - len(self.running):
                break
            if row.prefix.pages is None:
                prefixes.append(self._cache_prefix(row.prefix))
                token_count += row.prefix.length - row.prefix.shared_length

    def _can_admit(self, row: Row, reserved_pages: float) -> bool:
        slot_count = 0
        if self._has_states and row.state_slot == PADDING_SLOT:
            slot_count = (row.prefix.pages is None) + (row.prefix.unstarted_count > 1)
        page_count = reserved_pages + self._count_admission_pages(row)
        return page_count <= self.allocator.free_count and slot_count <= len(self.free_slots)

    def _fork_state(self, row: Row) -> None:
        """Give `row` a slot with the states of its prefix. The last row to start takes the prefix's own slot."""
        prefix = row.prefix
        prefix.started_count += 1
        row.state_slot = self.free_slots.pop() if prefix.unstarted_count else prefix.state_slot
        source = prefix.state_slot if prefix.length else EMPTY_SLOT
        if source != row.state_slot:
            self.state_copies.append((source, row.state_slot))

    def _release_slot(self, row: Row) -> None:
        prefix = row.prefix
        if row.state_slot != PADDING_SLOT:
            self.free_slots.append(row.state_slot)
            row.state_slot = PADDING_SLOT
            prefix.started_count -= 1
        elif self._has_states and prefix.pages is not None and prefix.unstarted_count == 1:
            self.free_slots.append(prefix.state_slot)

    def _count_admission_pages(self, row: Row) -> float:
        prefix_pages = count_pages(row.prefix.length) if row.prefix.pages is None else 0
        return prefix_pages + self._count_missing_pages(row) + self._count_reserved_pages(row)

    def _count_missing_pages(self, row: Row) -> int:
        return count_pages(len(row.tokens) + self.sync_interval) - len(row.pages)

    def _count_reserved_pages(self, row: Row) -> float:
        max_pages = count_row_pages(len(row.tokens) + row.count_remaining_tokens(), self.sync_interval)
        return (max_pages - count_pages(len(row.tokens) + self.sync_interval)) / 2

    def _allocate_missing_pages(self, row: Row) -> None:
        for _ in range(self._count_missing_pages(row)):
            row.pages.append(self.allocator.allocate_page())

    def _cache_prefix(self, prefix: Prefix) -> Prefix:
        prefix.pages, prefix.shared_length = self.allocator.allocate_prefix(prefix.tokens[:-1])
        self._cached_prefixes[prefix] = None
        if self._has_states:
            prefix.state_slot = self.free_slots.pop()
        return prefix

    def _evict_prefix(self, prefix: Prefix) -> None:
        self.allocator.release_pages(prefix.pages or [])
        prefix.pages = None
        if self._has_states and prefix.unstarted_count:
            self.free_slots.append(prefix.state_slot)
        del self._cached_prefixes[prefix]

    def _evict_idle_prefixes(self) -> bool:
        """Evict the prefixes that no row with pages uses. Returns whether there were any."""
        used_prefixes = {row.prefix for row in (*self.running, *self._idle_rows)}
        idle_prefixes = [prefix for prefix in self._cached_prefixes if prefix not in used_prefixes]
        for prefix in idle_prefixes:
            self._evict_prefix(prefix)
        return bool(idle_prefixes)

    def _evict_idle_row(self) -> bool:
        """Preempt the row whose turn ended last. Returns whether there was one."""
        if row := next(reversed(self._idle_rows), None):
            self._preempt_row(row)
        return row is not None

    def _preempt_row(self, row: Row) -> None:
        """Free `row`'s pages. It resumes later, from a prefix that includes all its tokens."""
        self.release_row(row)
        row.prefix, row.tokens, row.decoded_count = Prefix(row.prefix.tokens + row.tokens, 1), [], 0
