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
    stacked: bool = False  # one tensor has all of the above for every expert, along a first axis
    # Another layout that a checkpoint may have. It is read, and never written.
    otherwise: "TensorMapping | None" = None

    def as_stack(self, module: str, gated_size: int | None) -> "TensorMapping":
        """The layout of transformers 5 for one of the experts' matrices, which may have a gate."""
        matrix = module.removeprefix("experts_")
        layer, _, own = self.name.partition(".experts.")[0].rpartition(".")
        parts = (gated_size, gated_size) if gated_size and matrix != "down" else ()
        leaf = "gate_up_proj" if parts else f"{matrix}_proj"
        name, other = (f"{layer}.{mlp}.experts.{leaf}" for mlp in (own, "mlp"))
        return TensorMapping(
            name, (other,), parts, int(bool(parts) and matrix == "up"), stacked=True
        )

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
        if self.stacked:
            return shape[0], *replace(self, stacked=False).shape(shape[1:])
        rows, *rest = shape[EXPERT in self.name :]
        if self.depthwise:
            return sum(self.parts) or rest[0], 1, rows
        return (sum(self.parts) or rows, *rest)[:: -1 if self.transposed else 1]

    def narrow(self, shape: tuple[int, ...], dim: int, span: slice) -> tuple[int, slice, Self]:
        """Translates a range of one of the parameter's axes into a range of the tensor.

        Returns the tensor's axis, its range, and the mapping for that slice of the tensor. With
        `groups`, a range of rows must be whole groups. The axis may not be one that spans tensors.
        """
        if self.stacked and dim:
            dim, span, mapping = replace(self, stacked=False).narrow(shape[1:], dim - 1, span)
            return dim + 1, span, replace(mapping, stacked=True)
        if self.stacked:
            return dim, span, self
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
        first = int(self.stacked)
        return self.own_rows(tensor.swapaxes(first, -1) if self.transposed else tensor, first)

    def own_rows(self, array: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        """Takes this part out of an axis that has all `parts`. The groups get their own axis."""
        if not self.parts:
            return array
        start, end = (sum(self.parts[:i]) // self.groups for i in (self.part, self.part + 1))
        grouped = array.reshape(*array.shape[:axis], self.groups, -1, *array.shape[axis + 1 :])
        return grouped[(*[slice(None)] * (axis + 1), slice(start, end))]


@dataclass(frozen=True)
class PerHeadMapping(TensorMapping):
    """For a stack with a matrix for each head. In the tensor, the heads are the `groups`."""

    absorbed: bool = False  # whether each head's matrix is held transposed

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return sum(self.parts), shape[1 if self.absorbed else 2]

    def narrow(self, shape: tuple[int, ...], dim: int, span: slice) -> tuple[int, slice, Self]:
        rows = self.parts[self.part] // self.groups
        return super().narrow(shape, dim, slice(span.start * rows, span.stop * rows))

    def view(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return self.own_rows(tensor).swapaxes(1, 2) if self.absorbed else self.own_rows(tensor)


@dataclass(frozen=True)
class ReshapedMapping(TensorMapping):
    """For a tensor with the same values in another shape, such as a convolution over patches."""

    as_stored: tuple[int, ...] = ()

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.as_stored
