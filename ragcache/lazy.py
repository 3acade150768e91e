"""Attributes that are built on first use."""

import threading
from collections.abc import Callable
from typing import Any


class once[T]:
    """A `cached_property` that threads never compute twice, as they may the standard one."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build, self._name = build, build.__name__
        self.__doc__ = build.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        state = vars(instance)
        with state.setdefault(f"{self._name} lock", threading.Lock()):
            if self._name not in state:
                state[self._name] = self._build(instance)
        value: T = state[self._name]
        return value

    @staticmethod
    def done(instance: object, name: str) -> bool:
        return name in vars(instance)
