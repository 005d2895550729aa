"""Named arrays, a JSON header and their checksum in one safetensors file."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from scorejax._files import write_atomically
from scorejax._types import PyTree, StrPath

Arrays = dict[str, np.ndarray]

FORMAT_VERSION = 2
_HEADER_KEY = "scorejax"
# The dtypes of safetensors, by their codes. Its NumPy reader lacks the 8-bit floats.
DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def write_arrays(path: StrPath, arrays: Mapping[str, np.ndarray], content: PyTree) -> None:
    """Write `arrays` and the JSON node `content` to `path`, replacing any old file atomically."""
    # safetensors ignores strides, so a transposed array must first be made contiguous.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksum = _compute_checksum(arrays, content)
    header = {"format": FORMAT_VERSION, "checksum": checksum, "content": content}
    data = safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header, allow_nan=False)})
    write_atomically(path, data, overwrite=True)


def read_arrays(path: StrPath) -> tuple[Arrays, dict]:
    """Return the arrays and the header at `path`. Raise `ValueError` if the file is corrupt."""
    Path(path).open("rb").close()  # Python's errors name the file and the cause.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if _HEADER_KEY not in metadata:
            raise ValueError("it is a safetensors file, but scorejax did not write it.")
        header = json.loads(metadata[_HEADER_KEY])
        arrays = {
            name: np.ndarray(tensor["shape"], jnp.dtype(DTYPES[tensor["dtype"]]), tensor["data"])
            for name, tensor in safetensors.deserialize(Path(path).read_bytes())
        }
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"it is truncated, corrupt or not a safetensors file ({error}).") from None
    version = header.get("format", 1)
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format {version}, newer than {FORMAT_VERSION}. Upgrade scorejax.")
    if version > 1 and header["checksum"] != _compute_checksum(arrays, header["content"]):
        raise ValueError("it is corrupt: its contents do not match their checksum.")
    return arrays, header


def compute_digest(text: str, arrays: Iterable[PyTree]) -> str:
    """Return the SHA-256 of `text` followed by the bytes of `arrays`."""
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def _compute_checksum(arrays: Mapping[str, np.ndarray], content: PyTree) -> str:
    return compute_digest(json.dumps(content), (arrays[name] for name in sorted(arrays)))
