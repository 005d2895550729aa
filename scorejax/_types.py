"""Type aliases that several subpackages share."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import matplotlib.figure

# An alias is evaluated lazily, so `inspect.signature` works without importing Matplotlib.
type Figure = matplotlib.figure.Figure
# A pytree whose structure the user defines.
type PyTree = Any
type Shape = tuple[int, ...]
type StrPath = str | os.PathLike[str]
# A user's array, DataFrame, mapping of arrays, or ArviZ object.
type TableLike = Any
