"""Flax's method interceptors, which `jax.jit` knows nothing of.

A cached trace would ignore an interceptor, or keep it after its block. So nothing that is traced
under one may be cached, and what JAX traces later must get the interceptors of the original call.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from flax.linen import module

T = TypeVar("T")
_STACK = module._global_interceptor_stack  # Flax has no public way to read it


def active() -> bool:
    """Whether this thread is inside `nn.intercept_methods`."""
    return len(_STACK) > 0


@contextlib.contextmanager
def only(interceptors: Sequence[Any] = ()) -> Iterator[None]:
    """Puts these interceptors, innermost first, in place of the active ones."""

    def install(wanted: Sequence[Any]) -> list[Any]:
        removed = [_STACK.pop() for _ in range(len(_STACK))]
        for interceptor in reversed(wanted):
            _STACK.push(interceptor)
        return removed

    before = install(interceptors)
    try:
        yield
    finally:
        install(before)


def pinned(function: Callable[..., T]) -> Callable[..., T]:
    """Wraps a function so that it always runs under the interceptors that are active now."""
    return only(list(_STACK))(function)
