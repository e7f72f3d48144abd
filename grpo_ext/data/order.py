"""The order in which training iterates over its prompts."""

import numpy as np


class PromptIndexSampler:
    """An infinite sequence of row indices, reshuffled each epoch. Any position in it can be read directly."""

    def __init__(self, size: int, seed: int | None, stream: int = 0) -> None:
        """Sample from `size` rows. If `seed` is None, they are not shuffled. Each `stream` has another order."""
        self._size, self._seed, self._stream = size, seed, stream
        self._epoch, self._permutation = -1, np.arange(size)

    def get_indices(self, position: int, count: int) -> list[int]:
        return [self._get_index(index) for index in range(position, position + count)]

    def _get_index(self, position: int) -> int:
        epoch, offset = divmod(position, self._size)
        if epoch != self._epoch and self._seed is not None:
            generator = np.random.default_rng([self._seed, epoch, self._stream])
            self._epoch, self._permutation = epoch, generator.permutation(self._size)
        return int(self._permutation[offset])
