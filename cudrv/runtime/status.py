"""Status words: host memory in which kernels report invalid input. kernels_cu/common/status.cuh writes them."""

import collections
import ctypes
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from cudrv.core.errors import InvalidInputError
from cudrv.runtime.driver import check

WORD_BYTES = 8
WORDS_PER_PAGE = 256
CODE_BITS = 16
MAX_READERS = 256
_CLEAR_PAGE = bytearray(WORD_BYTES * WORDS_PER_PAGE)

_messages: list[str] = []
_lock = threading.RLock()


def get_fault_code(message: str) -> int:
    """The code of a message in this process. Never 0, which means no fault."""
    with _lock:
        if message not in _messages:
            _messages.append(message)
        return _messages.index(message) + 1


class StatusSlot:
    """One status word. Its fault is raised on the streams in `reader_ids`, or on any stream if there are none.

    `is_finished` tells whether no kernel can write the word any more.
    """

    def __init__(self, address: int, is_finished: Callable[[], bool]) -> None:
        self.address = address
        self.word = ctypes.c_int64.from_address(address)
        self.is_finished = is_finished
        self.reader_ids: collections.deque[object] = collections.deque(maxlen=MAX_READERS)

    def add_reader(self, stream_id: object) -> None:
        if stream_id not in self.reader_ids:
            self.reader_ids.append(stream_id)


class StatusWordPool:
    """The status words of one context. They are contiguous, so one comparison shows that all are clear."""

    def __init__(self) -> None:
        self.pages: list[Any] = []
        self.clear_pages: list[bytearray] = []
        self._slots: list[StatusSlot] = []

    def acquire_slot(self, is_finished: Callable[[], bool]) -> StatusSlot:
        """A clear word. Needs the context current, in relaxed capture mode."""
        with _lock:
            for index, slot in enumerate(self._slots):
                if slot.is_finished() and not slot.word.value:
                    self._slots[index] = StatusSlot(slot.address, is_finished)
                    return self._slots[index]
            page_index, word_index = divmod(len(self._slots), WORDS_PER_PAGE)
            if page_index == len(self.pages):
                self._add_page()
            address = ctypes.addressof(self.pages[page_index]) + WORD_BYTES * word_index
            self._slots.append(StatusSlot(address, is_finished))
            return self._slots[-1]

    def raise_pending(self, stream_id: object) -> None:
        """Raises a fault that is meant for this stream, once."""
        if self.clear_pages == self.pages:
            return
        with _lock:
            for slot in self._slots:
                fault = slot.word.value
                if fault and (not slot.reader_ids or stream_id in slot.reader_ids):
                    slot.word.value = 0
                    message = _messages[fault % (1 << CODE_BITS) - 1]
                    raise InvalidInputError(message.format(value=fault >> CODE_BITS))

    def _add_page(self) -> None:
        flags = driver.CU_MEMHOSTALLOC_DEVICEMAP | driver.CU_MEMHOSTALLOC_PORTABLE
        address = int(check(driver.cuMemHostAlloc(len(_CLEAR_PAGE), flags)))
        ctypes.memset(address, 0, len(_CLEAR_PAGE))
        self.pages.append((ctypes.c_char * len(_CLEAR_PAGE)).from_address(address))
        self.clear_pages = [_CLEAR_PAGE] * len(self.pages)
