"""An example of every kind of item that the installed client libraries have a type for."""

import collections.abc
import types
import typing

import typing_extensions


def examples(union):
    """Leaves out the classes of replies, which repeat the types for requests."""
    return list(map(example, filter(typing_extensions.is_typeddict, typing.get_args(union))))


def example(kind, depth=0):
    """Deep down, only required fields are given."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        wanted = {name: own for name, own in hints.items() if depth < 2 or "Required" in str(own)}
        return {name: example(own, depth + 1) for name, own in wanted.items()}
    if origin is typing.Literal:
        return arguments[0]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [example(arguments[0], depth)]
    if origin is dict or kind is object:
        return {}
    if origin in (typing.Union, types.UnionType, typing.Annotated, typing.Required):
        return example(arguments[0], depth)
    return {bool: True, int: 1, float: 1.0}.get(kind, ["x"] if "Sequence" in str(kind) else "x")
