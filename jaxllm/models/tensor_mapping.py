"""Where in a checkpoint a parameter lies. One description serves loading and saving."""

from dataclasses import dataclass, replace
from typing import Any, Self

from numpy.typing import NDArray

EXPERT = "{expert}"  # in a name, makes the parameter a stack of one tensor for each expert


@dataclass(frozen=True)
class TensorMapping:
    name: str  # without the base model's prefix
    fallbacks: tuple[str, ...] = ()  # other names, for a tensor that is tied to another
    # A tensor may hold several parameters, with these numbers of rows. With `groups`, it has the
    # first share of each, then the second, and so on.
    parts: tuple[int, ...] = ()
    part: int = 0
    groups: int = 1
    transposed: bool = False
    # A convolution's [taps, channels] is stored as [channels, 1, taps]. `parts` count its channels.
    depthwise: bool = False
    optional: bool = False  # a bias that is zero if the checkpoint lacks it
    # Names for one tensor that holds every expert's matrix, and which of how many matrices of an
    # expert this one is there. Such a tensor is read, and never written.
    stacks: tuple[str, ...] = ()
    stack_part: tuple[int, int] = (0, 1)

    def or_stacked(self, module: str) -> Self:
        """Also accepts an expert matrix in the stacked layout that transformers 5 uses."""
        if EXPERT not in self.name:
            return self
        parts = {"experts_gate": (0, 2), "experts_up": (1, 2), "experts_down": (0, 1)}
        leaf = "down_proj" if module == "experts_down" else "gate_up_proj"
        layer, _, own = self.name.partition(".experts.")[0].rpartition(".")
        names = tuple(f"{layer}.{mlp}.experts.{leaf}" for mlp in dict.fromkeys((own, "mlp")))
        return replace(self, stacks=names, stack_part=parts[module])

    def fused(self, name: str, parts: dict[str, int], groups: int = 1) -> Self:
        """Maps the parameter to its part of the checkpoint's fused module `name`.

        `parts` has the number of rows of each module in it. Any other module's mapping is
        unchanged.
        """
        *path, module, leaf = ["", *self.name.split(".")]
        if module not in parts:
            return self
        whole, part = ".".join([*path[1:], name, leaf]), list(parts).index(module)
        return replace(self, name=whole, parts=tuple(parts.values()), part=part, groups=groups)

    def names(self, shape: tuple[int, ...]) -> list[str]:
        """Returns the names of the tensors that a parameter of this shape is made from."""
        count = shape[0] if EXPERT in self.name else 1
        return [self.name.replace(EXPERT, str(index)) for index in range(count)]

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of each tensor that a parameter of this shape is made from."""
        rows, *rest = shape[EXPERT in self.name :]
        if self.depthwise:
            return sum(self.parts) or rest[0], 1, rows
        return (sum(self.parts) or rows, *rest)[:: -1 if self.transposed else 1]

    def narrow(self, shape: tuple[int, ...], dim: int, span: slice) -> tuple[int, slice, Self]:
        """Translates a range of one of the parameter's axes into a range of the tensor.

        Returns the tensor's axis, its range, and the mapping for that slice of the tensor. With
        `groups`, a range of rows must be whole groups.
        """
        dim -= EXPERT in self.name
        start, stop, mapping = span.start, span.stop, self
        if self.parts and dim == (1 if self.depthwise else 0):
            if self.groups == 1:
                first, mapping = sum(self.parts[: self.part]), replace(self, parts=(), part=0)
                start, stop = first + start, first + stop
            else:
                each = [rows // self.groups for rows in self.parts]
                start, stop = (end // each[self.part] * sum(each) for end in (start, stop))
                groups = (stop - start) // sum(each)
                mapping = replace(self, parts=tuple(rows * groups for rows in each), groups=groups)
        if (self.transposed or self.depthwise) and len(shape) > 1:
            dim = 1 - dim
        return dim * (2 if self.depthwise else 1), slice(start, stop), mapping

    def view(self, tensor: NDArray[Any]) -> NDArray[Any]:
        """Returns a view of the parameter's elements within the tensor, in order."""
        if self.depthwise:
            return replace(self, depthwise=False).view(tensor[:, 0]).swapaxes(-1, -2)
        tensor = tensor.T if self.transposed else tensor
        if not self.parts:
            return tensor
        start, end = (sum(self.parts[:i]) // self.groups for i in (self.part, self.part + 1))
        return tensor.reshape(self.groups, -1, *tensor.shape[1:])[:, start:end]
