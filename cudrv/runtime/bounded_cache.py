"""A dictionary with a size limit, for caches whose entries are stored conditionally."""

from collections import OrderedDict


class BoundedCache[Key, Value](OrderedDict[Key, Value]):
    """Evicts in insertion order, so that a lookup is a plain `get` and needs no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def store(self, key: Key, value: Value) -> Value:
        self[key] = value
        if len(self) > self._capacity:
            self.popitem(last=False)
        return value
