"""The registry of serializable classes, and of the terms that describe each in a file."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx

from scorejax._checks import require_shape
from scorejax._types import PyTree

_TERM_KEY = "scorejax_term"


class Record(NamedTuple):
    """One object as a file describes it. Each term is a number, an array, a record or a tuple."""

    kind: str
    version: int
    terms: dict[str, PyTree]


class Kind(NamedTuple):
    """The mapping between a class and its records. `serializable` documents the fields."""

    name: str
    version: int
    cls: type[Any]
    terms: tuple[str, ...]
    axes: dict[str, str]

    def get_terms(self, value: object) -> dict[str, PyTree]:
        """Return the terms that describe `value`, an instance of `cls`."""
        attributes = {term: name for name, term in get_field_terms(self.cls).items()}
        terms = (*self.axes, *self.terms)
        return {term: getattr(value, attributes.get(term, term)) for term in terms}

    def build(self, terms: dict[str, PyTree]) -> PyTree:
        """Validate `terms` and the invariants of `cls`, and return the instance they describe."""
        expected = {*self.axes, *self.terms}
        if set(terms) != expected:
            raise ValueError(f"its {self.name} has the terms {set(terms)}, not {expected}.")
        sizes: dict[str, int] = {}
        for term, axes in self.axes.items():  # Any leading axes are those of `jax.vmap`.
            sizes = dict(zip(axes[::-1], terms[term].shape[::-1], strict=False)) | sizes
            require_shape(term, terms[term], (..., *map(sizes.get, axes)))
        # Constructors sample and normalize, so they would not reproduce the saved bits.
        values = getattr(self.cls, "fields_from_terms", dict)(**terms)
        instance = object.__new__(self.cls)
        for field in dataclasses.fields(self.cls):
            term = field.metadata.get(_TERM_KEY, field.name)
            object.__setattr__(instance, field.name, values.get(term, field.default))
        if hasattr(instance, "__check_init__"):
            instance.__check_init__()
        return instance


KINDS: dict[str, Kind] = {}


def serializable[Class: type](
    name: str, *terms: str, version: int = 1, **axes: str
) -> Callable[[Class], Class]:
    """Register how a dataclass is saved. The registration does not apply to its subclasses.

    The terms are fixed for each version. A term is stored in the field that declares it with
    `serialized_field`, or else in the attribute of its name. If some terms are properties, the
    class maps them back to its fields in a static method `fields_from_terms`.

    Args:
        name: The name of the kind in files.
        *terms: The terms that are not arrays: settings and nested objects.
        version: Increment it, and add a migration, whenever the terms or their meaning change.
        **axes: The terms that are arrays, each with one letter for each axis.
    """

    def register(cls: Class) -> Class:
        KINDS[name] = Kind(name, version, cls, terms, axes)
        return cls

    return register


def serialized_field(term: str, **options: Any) -> Any:
    """Return an `eqx.field(**options)` that files call `term`, whatever its attribute name."""
    return eqx.field(metadata={_TERM_KEY: term}, **options)


def get_field_terms(cls: type) -> dict[str, str]:
    """Return the term of each `serialized_field` of `cls`, by its attribute name."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {f.name: f.metadata[_TERM_KEY] for f in fields if _TERM_KEY in f.metadata}


def get_kind(value: object) -> Kind | None:
    """Return the kind of `value`, or `None` if its class is not registered."""
    return next((kind for kind in KINDS.values() if kind.cls is type(value)), None)
