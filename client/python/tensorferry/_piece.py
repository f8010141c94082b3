"""The unit of a layout."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Piece:
    """A box of a global tensor, which lies in a rank's buffer from `position` on.

    Attributes:
        tensor: The global tensor's name.
        offset: Where the box starts in that tensor.
        shape: The box's.
        transposed: The box's last two axes are swapped.
        flat: Only this range of the box's elements, in row-major order.
        buffer: Default: the buffer with the tensor's name.
        position: Default: the buffer's start.
        steps: Along each axis, it takes every n-th element of the tensor. `shape` counts those.
        strides: For each axis, how many of the buffer's elements lie from one element to the next.
    """

    tensor: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    transposed: bool = False
    flat: tuple[int, int] | None = None
    buffer: str = ""
    position: tuple[int, ...] = ()
    steps: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
