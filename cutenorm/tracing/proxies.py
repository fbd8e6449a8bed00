"""What traced code gets in place of the objects that it reaches. Each use goes to the watcher, or is refused."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .errors import Unfollowed


class Watched(NamedTuple):
    watcher: Any  # The Watcher that made the proxy, which imports this module.
    source: str
    value: Any


def watched_in(proxy: "Proxy") -> Watched:
    return object.__getattribute__(proxy, "watched")


def refusal(action: str) -> Callable[..., Any]:
    def refuse(self: Any, *_: Any, **__: Any) -> Any:
        kind = type(watched_in(self).value).__name__ if type(self) is Proxy else "list"
        raise Unfollowed(f"it {action} a {kind}")

    return refuse


def forwarded(name: str, template: str) -> Callable[..., Any]:
    return lambda self, *others: watched_in(self).watcher.special_method(self, name, template, others)


class Proxy:
    def __init__(self, watched: Watched) -> None:
        object.__setattr__(self, "watched", watched)

    def __getattribute__(self, name: str) -> Any:
        if name == "__torch_function__":  # torch looks for it on every argument.
            raise AttributeError(name)
        return watched_in(self).watcher.attribute(self, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return watched_in(self).watcher.call(self, arguments, keywords)

    def __iter__(self) -> Iterator[Any]:
        return watched_in(self).watcher.iterate(self)

    __getitem__ = forwarded("__getitem__", "{}[{}]")
    __contains__ = forwarded("__contains__", "{1} in {0}")
    __len__ = forwarded("__len__", "len({})")
    __bool__ = forwarded("__bool__", "bool({})")
    __float__ = forwarded("__float__", "float({})")
    __eq__ = forwarded("__eq__", "{} == {}")
    __ne__ = forwarded("__ne__", "{} != {}")
    __setattr__ = __delattr__ = __setitem__ = __delitem__ = refusal("has a side effect on")
    __repr__ = __str__ = __format__ = refusal("prints")
    __hash__ = refusal("hashes")


class FrozenList(list):
    """A copy of a list of constants. torch's functions take it, as they would not take a proxy."""

    append = extend = insert = pop = remove = clear = sort = reverse = refusal("has a side effect on")
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refusal("has a side effect on")
