"""User-defined functions and modules. A file stores their leaves, and a template their code."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from scorejax._types import PyTree
from scorejax.serialization.migrations import migrate_leaf_paths
from scorejax.serialization.registry import get_field_terms

_MAX_REPORTED_MISMATCHES = 3


class UserObject(NamedTuple):
    """The name of a saved function or module, and its arrays and numbers by path."""

    label: str
    leaves: dict[str, PyTree]

    def fill_template(self, template: PyTree) -> PyTree:
        """Return `template` with its arrays and numbers replaced by `leaves`."""
        if template is None:
            raise ValueError(
                f"it contains your own `{self.label}`, and files contain no code. "
                "Pass a template of it: `load(path, like=...)`."
            )
        expected = get_leaves(template)
        leaves = migrate_leaf_paths(self.leaves, expected)
        check_leaf_shapes(leaves, expected, f"its `{self.label}` does not match `like`")
        filled = [leaves.get(path, leaf) for path, leaf in _iterate_leaves(template)]
        return jax.tree.unflatten(jax.tree.structure(template), filled)


def get_leaves(tree: PyTree) -> dict[str, PyTree]:
    """Return the arrays and numbers of `tree`, by path."""
    return {path: leaf for path, leaf in _iterate_leaves(tree) if eqx.is_array_like(leaf)}


def join_path(path: str, key: object) -> str:
    """Return the dotted path of the child `key` of the node at `path`."""
    return ".".join(filter(None, (path, str(key))))


def check_leaf_shapes(
    actual: Mapping[str, PyTree], expected: Mapping[str, PyTree], problem: str
) -> None:
    """Raise `ValueError`, starting with `problem`, unless the paths and the shapes are equal."""
    mismatches = [f"{path} is missing" for path in expected if path not in actual]
    mismatches += [f"{path} is unexpected" for path in actual if path not in expected]
    mismatches += [
        f"{path} has shape {tuple(np.shape(actual[path]))}, not {np.shape(array)}"
        for path, array in expected.items()
        if np.shape(actual.get(path, array)) != np.shape(array)
    ]
    if mismatches:
        num_omitted = len(mismatches) - _MAX_REPORTED_MISMATCHES
        suffix = f"; and {num_omitted} more" if num_omitted > 0 else ""
        raise ValueError(f"{problem}: {'; '.join(mismatches[:_MAX_REPORTED_MISMATCHES])}{suffix}.")


def _iterate_leaves(node: PyTree, path: str = "") -> Iterator[tuple[str, PyTree]]:
    """Yield the path and the value of each leaf, in the order of `jax.tree.leaves`."""
    if jax.tree_util.all_leaves([node]):
        yield path, node
        return
    if hasattr(node, "gather_pytree_data_fields"):
        # NumPyro numbers a distribution's parameters, in an order that differs in each process.
        children = zip(node.gather_pytree_data_fields(), node.tree_flatten()[0], strict=True)
    else:
        keyed_children, _ = jax.tree_util.flatten_one_level_with_keys(node)
        children = [(jax.tree_util.keystr((k,), simple=True), v) for k, v in keyed_children]
    terms = get_field_terms(type(node))
    for name, child in children:
        yield from _iterate_leaves(child, join_path(path, terms.get(name, name)))
