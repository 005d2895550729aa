"""Migrations from each version of a kind to the next. None is ever removed."""

import re
from collections.abc import Callable, Collection
from functools import partial

import jax.numpy as jnp
import numpy as np

from scorejax._types import PyTree
from scorejax.serialization.container import Arrays
from scorejax.serialization.registry import Record


def migrate_record(record: Record) -> Record:
    """Return the latest version of `record`. The caller migrates the records among its terms."""
    while migration := MIGRATIONS.get((record.kind, record.version)):
        record = migration(record.kind, **record.terms)
    return record


def migrate_resume_file(fingerprint: str, arrays: Arrays) -> Record:
    """Return the record of a resume file of format 1, which has numbered arrays and no kind."""
    leaves = tuple(jnp.asarray(arrays[str(i)]) for i in range(len(arrays)))
    # The integer step counts of the optimizers separate the groups of arrays.
    adam_index, muon_index, _ = (i for i, leaf in enumerate(leaves) if leaf.dtype == np.int32)
    squares_index = (adam_index + muon_index + 1) // 2
    terms = {
        "fingerprint": fingerprint,
        "weights": leaves[:adam_index],
        "count": leaves[adam_index],
        "adam_means": leaves[adam_index + 1 : squares_index],
        "adam_squares": leaves[squares_index:muon_index],
        "muon_means": leaves[muon_index + 1 : -3],
        "losses": np.asarray(leaves[-1]),
    }
    return Record("training_run", 1, terms)


def migrate_leaf_paths(saved: dict[str, PyTree], expected: Collection[str]) -> dict[str, PyTree]:
    """Move the `saved` leaves of library objects in a user's module to their `expected` paths."""
    leaves = {path: leaf for path, leaf in saved.items() if path in expected or np.size(leaf)}
    for path in set(expected) - set(saved):
        for old_path in {re.sub(new, old, path) for new, old in _RENAMED_PATHS} & set(saved):
            leaves[path] = saved[old_path]
            if old_path not in expected:
                leaves.pop(old_path, None)
    return leaves


def _triangularize_factors(kind: str, factors: PyTree, **terms: PyTree) -> Record:
    """Replace each dense factor `F`, which DSM could produce, by a triangular one of `F F'`."""
    if np.triu(factors, 1).any():
        factors = jnp.linalg.qr(factors.mT, "r").mT
    return Record(kind, 2, {**terms, "factors": factors})


def _inline_layers(kind: str, network: Record, shape: PyTree, **terms: PyTree) -> Record:
    layers = tuple(zip(network.terms["weights"], network.terms["biases"], strict=True))
    return Record(kind, 2, {**terms, "layers": layers, "dim": shape[0]})


def _inline_function(kind: str, function: Record) -> Record:
    return Record(kind, 2, function.terms)


def _split_fitted_prior(kind: str, variances: PyTree, **terms: PyTree) -> Record:
    blend = Record("blend", 1, {term: terms.pop(term) for term in ("parts", "levels", "weights")})
    affine = {"prior": blend, "origin": terms["mean"], "matrix": terms.pop("transform")}
    affine |= {"unit": terms.pop("unit"), "variances": variances if variances.size else None}
    return Record("fitted_model", 1, {**terms, "model": Record("affine", 1, affine)})


def _declare_log_density(kind: str, is_energy: bool, **terms: PyTree) -> Record:
    return Record("fitted_prior", 2, {**terms, "has_log_density": is_energy})


def _add_columns_and_link(kind: str, **terms: PyTree) -> Record:
    return Record(kind, 3, {**terms, "columns": None, "link": None})


def _add_traced_sigma(version: int, kind: str, **terms: PyTree) -> Record:
    return Record(kind, version, {**terms, "traced_sigma": None})


def _add_factor_fingerprints(kind: str, **terms: PyTree) -> Record:
    return Record(kind, 2, {**terms, "factor_fingerprints": None})


MIGRATIONS: dict[tuple[str, int], Callable[..., Record]] = {
    ("gaussian_mixture", 1): _triangularize_factors,
    ("score_mlp", 1): _inline_layers,
    ("energy_mlp", 1): _inline_layers,
    ("from_score", 1): _inline_function,
    ("from_denoiser", 1): _inline_function,
    ("fitted_prior", 1): _split_fitted_prior,
    ("fitted_model", 1): _declare_log_density,
    ("fitted_prior", 2): _add_columns_and_link,
    ("score_mlp", 2): partial(_add_traced_sigma, 3),
    ("energy_mlp", 2): partial(_add_traced_sigma, 3),
    ("fitted_prior", 3): partial(_add_traced_sigma, 4),
    ("named_prior", 1): _add_factor_fingerprints,
}
# Pairs of a pattern in a current path, and its replacement in an old one.
_RENAMED_PATHS = (
    (r"\bfunction\b", "function.function"),
    (r"\bmodel\.(prior\.|(?=unit$|variances$))", ""),
    (r"\bmodel\.matrix$", "transform"),
    (r"\bmodel\.origin$", "mean"),
    (r"\bnoise\.(?=std$)", "noise_"),
    (r"\bnoise\.", ""),
    (r"\by$", "counts"),
)
