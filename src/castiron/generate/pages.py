"""Who holds which page of the KV cache. Touches no tensor."""

import heapq
import itertools
from collections.abc import Sequence

from castiron.primitives import PAGE_TOKENS

_Content = tuple[int, tuple[int, ...]]  # The serial number of the text before a page, and the page's own tokens.


class PagePool:
    """With `remember`, a full page keeps its text after use, for any later sequence that starts the same way."""

    def __init__(self, pages: int, remember: bool) -> None:
        self.remembers, self.size = remember, pages
        self._holders = [0] * pages
        self._blank = list(range(pages))  # A heap, so that a sequence's pages tend to be neighbours.
        self._idle: dict[int, None] = {}  # Remembered but unheld, the least recently used first.
        self._by_content: dict[_Content, int] = {}
        self._contents: dict[int, tuple[_Content, int]] = {}  # With the serial number of the text that it ends.
        self._serials = itertools.count(1)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = heapq.heappop(self._blank)
        else:
            page = next(iter(self._idle))
            del self._idle[page], self._by_content[self._contents.pop(page)[0]]
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A text's start is the likeliest to be wanted again.
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._contents:
                self._idle[page] = None
            elif self._holders[page] == 0:
                heapq.heappush(self._blank, page)

    def take_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Hold the remembered pages with which `tokens` starts."""
        pages: list[int] = []
        while (page := self._by_content.get(self._content(tokens, pages, len(pages)))) is not None:
            pages.append(self._hold(page))
        return pages

    def publish(self, tokens: Sequence[int], pages: list[int], index: int) -> None:
        """Note that `pages[index]` is now full. If its text has a page already, that one takes its place."""
        if not self.remembers:
            return
        content, page = self._content(tokens, pages, index), pages[index]
        if content in self._by_content:
            pages[index] = self._hold(self._by_content[content])
            self.release([page])
        else:
            self._by_content[content], self._contents[page] = page, (content, next(self._serials))

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def _content(self, tokens: Sequence[int], pages: Sequence[int], index: int) -> _Content:
        before = self._contents[pages[index - 1]][1] if index else 0
        return before, tuple(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
