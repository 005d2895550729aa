"""`save` and `load`."""

import functools
import importlib
import pkgutil

import equinox as eqx

from scorejax._checks import require_instance
from scorejax._types import PyTree, StrPath
from scorejax.serialization import codec


@functools.cache
def _register_kinds() -> None:
    """Import the modules that define serializable classes, which registers them."""
    for name in ("priors", "networks", "densities", "sbi", "imaging.prior"):
        package = importlib.import_module(f"scorejax.{name}")
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")


def save(path: StrPath, prior: eqx.Module) -> None:
    """Write a prior to one safetensors file, with no pickle, replacing any old file atomically.

    Args:
        path: The file to write. `.safetensors` is the usual suffix.
        prior: Any prior or Equinox module. Of your own modules, the arrays and numbers are saved,
            but not the code, the static fields, or what a function closes over.

    Examples:
        >>> sj.save("prior.safetensors", sj.GaussianMixture([1], [[3.0]], [[[1.0]]]))
        >>> sj.load("prior.safetensors").means.tolist()
        [[3.0]]
    """
    remedy = "The path comes first, and `fit` returns (prior, history)."
    require_instance("prior", prior, eqx.Module, remedy)
    codec.write_object(path, prior)


def load(path: StrPath, *, like: PyTree = None) -> PyTree:
    """Read a prior that `save` wrote, in this release or any before. No code in the file is run.

    Args:
        path: The file to read.
        like: A template, needed only if the prior contains your own function or module. Pass that
            function or a module of the same shapes (a tuple, if there are several), or a whole
            prior like the saved one. Its arrays are checked by name and shape, then replaced.

    Raises:
        ValueError: If the file is corrupt, has a newer format, or does not match the template.

    Examples:
        >>> sj.save("own.safetensors", sj.from_score(jnp.negative))
        >>> sj.load("own.safetensors", like=jnp.negative).score([2.0]).tolist()
        [-2.0]
    """
    _register_kinds()
    return codec.read_object(path, like)
