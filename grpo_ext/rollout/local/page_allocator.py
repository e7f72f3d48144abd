"""Reference-counted page numbers of the KV cache."""

from collections import Counter
from collections.abc import Sequence

from grpo_ext.kernels.kv_cache import PADDING_PAGE, PAGE_SIZE

_PageKey = tuple[int, tuple[int, ...]]  # the previous page, and this page's tokens


class PageAllocator:
    """Prefixes that start with the same tokens, such as a system prompt, share the pages of those tokens."""

    def __init__(self, page_count: int) -> None:
        self._free_pages = list(range(page_count - 1, PADDING_PAGE, -1))
        self._reference_counts = Counter[int]()
        self._pages_by_key: dict[_PageKey, int] = {}
        self._keys_by_page: dict[int, _PageKey] = {}
        self.high_water_mark = PADDING_PAGE + 1  # no page from this number on has been used

    @property
    def free_count(self) -> int:
        return len(self._free_pages)

    def allocate_page(self) -> int:
        page = self._free_pages.pop()
        self._reference_counts[page] = 1
        self.high_water_mark = max(self.high_water_mark, page + 1)
        return page

    def allocate_prefix(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Return the pages of `tokens`, and how many leading tokens are in pages that another prefix fills."""
        pages, shared_length = list[int](), 0
        for start in range(0, len(tokens), PAGE_SIZE):
            key = pages[-1] if pages else PADDING_PAGE, tuple(tokens[start : start + PAGE_SIZE])
            if page := self._pages_by_key.get(key):
                self._reference_counts[page] += 1
                shared_length += len(key[1])
            else:
                page = self._pages_by_key[key] = self.allocate_page()
                self._keys_by_page[page] = key
            pages.append(page)
        return pages, shared_length

    def release_pages(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._reference_counts[page] -= 1
            if not self._reference_counts[page]:
                self._free_pages.append(page)
                if key := self._keys_by_page.pop(page, None):
                    del self._pages_by_key[key]
