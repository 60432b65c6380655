"""What the lowering of one product has to say for itself, for `explain`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """Carries items to the innermost listener on this thread. With none, they are dropped."""

    def __init__(self, name: str) -> None:
        self._items: contextvars.ContextVar[list[T] | None] = contextvars.ContextVar(
            name, default=None
        )

    def __call__(self, item: T) -> None:
        if (items := self._items.get()) is not None:
            items.append(item)

    @property
    def is_heard(self) -> bool:
        return self._items.get() is not None

    @contextlib.contextmanager
    def listen(self) -> Iterator[list[T]]:
        items: list[T] = []
        token = self._items.set(items)
        try:
            yield items
        finally:
            self._items.reset(token)


note = Channel[str]("notes")
