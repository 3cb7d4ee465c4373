"""Registries of the kinds of things that a store can name, such as its encoder or its search structure.

A store names kinds, and never code: a name is only ever looked up among the classes that are registered already.
"""

from collections.abc import Collection
from typing import ClassVar, Generic, Protocol, TypeVar

from streamhash.errors import StoreError
from streamhash.storage import codec


class HasKind(Protocol):
    kind: ClassVar[str]


T = TypeVar("T", bound=HasKind)


class Registry(Generic[T]):
    """The classes of one category, by their `kind`.

    Parameters
    ----------
    category
        What the kinds are kinds of, as a manifest's features spell it.
    in_format_1
        The kinds that 0.1.0 handles. Any other makes a store format 2.
    """

    def __init__(self, category: str, in_format_1: Collection[str] = ()) -> None:
        self.category, self._in_format_1 = category, in_format_1
        self._classes: dict[str, type[T]] = {}

    def register(self, cls: type[T]) -> None:
        """Add a class, and let stores that name it be opened."""
        known = self._classes.setdefault(cls.kind, cls)
        if known is not cls:
            raise ValueError(f"The {self.category} kind {cls.kind!r} is taken by {known.__qualname__}.")
        codec.KNOWN_FEATURES.update(self.features(cls.kind))

    def __getitem__(self, kind: str) -> type[T]:
        if kind not in self._classes:
            raise StoreError(f"This streamhash has no {self.category} of the kind {kind!r}. Upgrade it.")
        return self._classes[kind]

    def features(self, kind: str) -> tuple[str, ...]:
        """Return what a manifest must list if it uses this kind, which has to be registered."""
        return () if self[kind].kind in self._in_format_1 else (f"{self.category}:{kind}",)
