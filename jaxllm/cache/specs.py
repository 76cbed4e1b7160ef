"""What a layer keeps from one step to the next. Each layer declares one of these in `Layer.keeps`.

They are plain values, which both the device's arrays and the host's cache manager are made from.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class KeysAndValues:
    """The base of the specs that keep a key and a value for each token and head."""

    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class FullAttention(KeysAndValues):
    """The keys and values of every token."""


@dataclass(frozen=True)
class SlidingWindow(KeysAndValues):
    """The keys and values of the latest tokens. The blocks behind the window are freed."""

    window: int  # how many keys a query sees, its own included


@dataclass(frozen=True)
class CrossAttention(KeysAndValues):
    """What a decoder layer keeps of a sequence that starts with an encoder's tokens.

    The slots of those tokens hold the keys and values that the layer attends across to. The later
    slots hold the keys and values of its self-attention.
    """


@dataclass(frozen=True)
class EncoderOnly(KeysAndValues):
    """Keys and values that last only while the layer runs, so that its blocks take no memory."""


@dataclass(frozen=True)
class Latent:
    """One vector for every token, which all heads derive their keys and values from."""

    width: int


@dataclass(frozen=True)
class StateArray:
    """One float32 array of a recurrent state."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()  # their logical names, if a mesh may divide one


@dataclass(frozen=True)
class Recurrent:
    """A state of fixed size that sums up all tokens so far, and so takes one slot a sequence."""

    arrays: tuple[StateArray, ...]


@dataclass(frozen=True)
class SharedWith:
    """Nothing of its own: the layer reads the keys and values that an earlier layer has written."""

    layer: int


@dataclass(frozen=True)
class Stateless:
    """Nothing: the layer looks at each token by itself."""


GroupSpec = KeysAndValues | Latent | Recurrent
CacheSpec = GroupSpec | SharedWith | Stateless
