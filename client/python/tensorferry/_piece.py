"""The unit of a layout."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Piece:
    """A box of a global tensor, which lies in a rank's buffer from `position` on."""

    tensor: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    transposed: bool = False
    """The box's last two axes are swapped."""
    flat: tuple[int, int] | None = None
    """Only this range of the box's elements, in row-major order."""
    buffer: str = ""
    """Default: the buffer with the tensor's name."""
    position: tuple[int, ...] = ()
    """Default: the buffer's start."""
    steps: tuple[int, ...] | None = None
    """Along each axis, it takes every n-th element of the tensor. `shape` counts those taken."""
    strides: tuple[int, ...] | None = None
    """For each axis, how many of the buffer's elements lie between one element and the next."""
