"""A free list for page and slot numbers."""


class Allocator:
    """Allocates numbers from 0 to `capacity - 1`. Making one is O(1), however large the pool."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._returned: list[int] = []
        self._untouched = 0

    @property
    def available(self) -> int:
        return self.capacity - self._untouched + len(self._returned)

    def take(self, count: int) -> list[int]:
        if count > self.available:
            raise RuntimeError(f"asked for {count} with {self.available} available")
        reused = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        start, self._untouched = self._untouched, self._untouched + count - len(reused)
        return [*reused, *range(start, self._untouched)]

    def release(self, numbers: list[int]) -> None:
        self._returned += numbers
