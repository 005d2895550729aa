"""Conversion between objects and the JSON nodes that the manual's page on the format defines."""

import math
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorejax._types import PyTree, StrPath
from scorejax.serialization.container import DTYPES, Arrays, read_arrays, write_arrays
from scorejax.serialization.migrations import migrate_record, migrate_resume_file
from scorejax.serialization.registry import KINDS, Record, get_kind
from scorejax.serialization.templates import UserObject, check_leaf_shapes, get_leaves, join_path

_JSON_SCALAR_TYPES = (bool, int, float, str, type(None))


def write_object(path: StrPath, value: PyTree) -> None:
    """Save `value`, an instance of a registered class or any other pytree, to `path`."""
    arrays: Arrays = {}
    write_arrays(path, arrays, _encode_node(value, arrays, ""))


def read_object(path: StrPath, like: PyTree = None) -> PyTree:
    """Load a file of any format version, with user-defined objects taken from `like` in order."""
    try:
        arrays, header = read_arrays(path)
        if "run" in header:
            return _build_object(migrate_resume_file(header["run"], arrays), iter(()))
        content = _decode_node(header["prior" if header["format"] == 1 else "content"], arrays, "")
        if arrays:
            raise ValueError(f"it contains an array, {next(iter(arrays))}, that its header lacks.")
        templates = _iterate_user_objects(like)
        value = _build_object(content, templates)
        if get_kind(like):
            check_leaf_shapes(get_leaves(value), get_leaves(like), "it does not match `like`")
        if (unused := next(templates, None)) is not None:
            raise ValueError(f"it has no counterpart of the {type(unused).__name__} in `like`.")
        return value
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: its header is corrupt ({error!r}).") from None


def _get_children(value: PyTree) -> dict | None:
    """Return the children of a tuple, a dictionary or a registered object, and otherwise `None`."""
    if kind := get_kind(value):
        return kind.get_terms(value)
    if type(value) is tuple:
        return dict(enumerate(value))
    return value if type(value) is dict else None


def _iterate_user_objects(value: PyTree) -> Iterator[PyTree]:
    if (children := _get_children(value)) is not None:
        for child in children.values():
            yield from _iterate_user_objects(child)
    elif not isinstance(value, _JSON_SCALAR_TYPES) and not eqx.is_array(value):
        yield value


def _encode_node(value: PyTree, arrays: Arrays, path: str) -> PyTree:
    """Return the JSON node that describes `value`, and add its arrays to `arrays`."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, _JSON_SCALAR_TYPES):
        return value
    if eqx.is_array(value):
        return _encode_array(value, arrays, path)
    children = _get_children(value)
    items = (get_leaves(value) if children is None else children).items()
    nodes = {key: _encode_node(child, arrays, join_path(path, key)) for key, child in items}
    if children is None:
        return {"own": getattr(value, "__name__", type(value).__name__), "leaves": nodes}
    if kind := get_kind(value):
        return {"kind": kind.name, "version": kind.version, "terms": nodes}
    return list(nodes.values()) if type(value) is tuple else {"dict": nodes}


def _encode_array(value: Array | np.ndarray, arrays: Arrays, path: str) -> dict:
    """Add an array or a PRNG key to `arrays` under `path`, and return its JSON node."""
    if isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = _encode_array(jax.random.key_data(value), arrays, path)
        return {"key": str(jax.random.key_impl(value)), "data": data}
    array = np.asarray(value)
    if array.dtype.name in DTYPES.values():
        arrays[path] = array
    elif jnp.issubdtype(array.dtype, jnp.number):
        arrays[path] = np.ascontiguousarray(array[..., None]).view(np.uint8)
    else:
        raise ValueError(f"Cannot save the array {path!r}: its dtype {array.dtype} is not numeric.")
    is_numpy = isinstance(value, np.ndarray)
    return {"array": list(array.shape), "dtype": array.dtype.name, "numpy": is_numpy}


def _decode_node(node: PyTree, arrays: Arrays, path: str) -> PyTree:
    """Return the value of a JSON node, with objects as records. Its arrays leave `arrays`."""

    def decode_all(nodes: dict) -> dict:
        return {k: _decode_node(child, arrays, join_path(path, k)) for k, child in nodes.items()}

    match node:
        case list():
            return tuple(decode_all(dict(enumerate(node))).values())
        case {"float": text}:
            return float(text)
        case {"dict": nodes}:
            return decode_all(nodes)
        case {"own": label, "leaves": nodes}:
            return UserObject(label, decode_all(nodes))
        case {"kind": kind, "terms": nodes} | {"kind": kind, "fields": nodes}:
            return Record(kind, node.get("version", 1), decode_all(nodes))
        case {"key": implementation, "data": data}:
            key_data = jnp.asarray(_pop_array(data, arrays, path))
            return jax.random.wrap_key_data(key_data, impl=implementation)
        case dict():
            return _pop_array(node, arrays, path)
    return node


def _pop_array(node: dict, arrays: Arrays, path: str) -> Array | np.ndarray:
    """Remove the array at `path` from `arrays`, and validate it against its JSON node."""
    expected = f"{node['dtype']}{node['array']}"
    if path not in arrays:
        raise ValueError(f"the array {path} is missing.")
    array = arrays.pop(path)
    if node["dtype"] not in DTYPES.values():
        array = array.view(jnp.dtype(node["dtype"]))[..., 0]
    actual = f"{array.dtype}{list(array.shape)}"
    if actual != expected:
        raise ValueError(f"{path} is {actual}, not {expected}.")
    if not node["numpy"] and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(
            f"{path} is {array.dtype}, which JAX would round. "
            'Call `jax.config.update("jax_enable_x64", True)` first.'
        )
    return array if node["numpy"] else jnp.asarray(array)


def _build_object(value: PyTree, templates: Iterator[PyTree]) -> PyTree:
    """Replace each record in `value` by its object, and each user object by a filled template."""
    match value:
        case Record():
            name, version, terms = migrate_record(value)
            if name not in KINDS or version != KINDS[name].version:
                raise ValueError(f"there is no {name!r} of version {version}. Upgrade scorejax.")
            return KINDS[name].build(_build_object(terms, templates))
        case UserObject():
            return value.fill_template(next(templates, None))
        case tuple():
            return tuple(_build_object(child, templates) for child in value)
        case dict():
            return {key: _build_object(child, templates) for key, child in value.items()}
    return value
