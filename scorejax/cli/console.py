"""The option types and the messages of the command line.

This module imports neither JAX nor NumPy, so that `--help` is fast.
"""

import contextlib
import dataclasses
import os
import re
import sys
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, Token, validators

# The errors that are reported in one line. JAX raises `RuntimeError` when it runs out of memory.
REPORTED_ERRORS = FloatingPointError, ImportError, MemoryError, OSError, ValueError, RuntimeError
# The library's errors name these keywords. They are printed as the options that set them.
_KEYWORDS = r"(?<![\w/])(data_range|noise_std|patch_size|learning_rate|max_sigma)(?![\w/]|\.\w)"
# JAX reports a corrupt cache entry only by this warning, which names the function and not the file.
_CACHE_WARNING = r"Error (?:reading|writing) persistent compilation cache entry for '(.+?)'"


class StoredUnits(float):
    """A noise level in the units that a file stores, as opposed to a fraction of white."""

    def to_fraction(self, data_range: float) -> float:
        """Return the level as a fraction of `data_range`, the stored value of white."""
        if self >= data_range:
            raise ValueError(
                f"noise_std is {self:g} in stored units, but white is {data_range:g}. Pass a lower "
                "level, or a fraction of white such as 10/255."
            )
        return self / data_range


def _parse_fraction(_: type, tokens: Sequence[Token]) -> float:
    numerator, slash, denominator = tokens[0].value.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except ValueError, ZeroDivisionError:
        raise ValueError("Pass a number such as 0.04, or a fraction such as 10/255.") from None


def _parse_noise(annotation: type, tokens: Sequence[Token]) -> float:
    level = _parse_fraction(annotation, tokens)
    return StoredUnits(level) if level >= 1 and "/" not in tokens[0].value else level


def _parse_integer(_: type, tokens: Sequence[Token]) -> int:
    """Parse an integer. Cyclopts would round a value such as 1.4."""
    with contextlib.suppress(ValueError):
        if (number := float(tokens[0].value)).is_integer():
            return int(number)
    raise ValueError("Pass an integer.")


_PATHS_HELP = "Images or directories of images, then the output file or directory."
_NOISE_HELP = (
    "The standard deviation of the noise: a fraction of white, such as 0.04 or 10/255, or, if it "
    "is 1 or more, in the file's stored units, such as 120. By default, it is estimated."
)
Count = Annotated[int, Parameter(converter=_parse_integer, validator=validators.Number(gt=0))]
Fraction = Annotated[float, Parameter(converter=_parse_fraction, show_default=False)]
Noise = Annotated[float | None, Parameter(converter=_parse_noise, help=_NOISE_HELP)]
Paths = Annotated[str, Parameter(name="IN... OUT", help=_PATHS_HELP)]
Precision = Literal["float32", "tensorfloat32", "bfloat16"]
Seed = Annotated[
    int, Parameter(converter=_parse_integer, validator=validators.Number(gte=0, lt=2**32))
]


@Parameter(name="*")
@dataclasses.dataclass(frozen=True)
class Options:
    """The options that all restoration commands accept.

    Attributes:
        prior: A file from `scorejax train` or `scorejax convert`, instead of the embedded prior.
        method: The method with the best benchmark results, or the slower, stochastic SNORE.
        data_range: The stored value of white. By default, the scale is estimated from the signal.
        no_data: A stored value that marks missing data. Such pixels are written unchanged.
        precision: The precision of the network's products. On an accelerator, use bfloat16.
        seed: The random seed.
        strip: Omit the metadata, including the location.
        overwrite: Replace existing files. Without it, a batch skips them.
        quiet: Print only warnings and errors.
    """

    prior: Path | None = None
    method: Literal["auto", "snore"] = "auto"
    data_range: float | None = None
    no_data: float | None = None
    precision: Precision = "float32"
    seed: Seed = 0
    strip: bool = False
    overwrite: bool = False
    quiet: bool = False


def print_message(message: str) -> None:
    """Print `message` to standard error."""
    print(message, file=sys.stderr)


def has_progress_bars(quiet: bool = False) -> bool:
    """Return whether to show progress bars, which would fill a log that is not a terminal."""
    return not quiet and sys.stderr.isatty()


def report_error(error: BaseException) -> None:
    """Print `error` in one line, with the library's keywords spelled as options."""

    def to_option(keyword: re.Match[str]) -> str:
        return "--" + keyword[0].removesuffix("_std").replace("_", "-")

    message = " ".join(str(error).split())
    message = re.sub("`(overwrite|strip)=True`", r"--\1", message)
    message = re.sub(_KEYWORDS, to_option, message)
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    elif isinstance(error, MemoryError):
        message = f"There is not enough memory. {message}"
    print_message(f"scorejax: {message}")


@contextlib.contextmanager
def report_warnings(prefix: str | Path) -> Generator[None]:
    """Print each distinct warning once, after `prefix`, and evict corrupt cache entries."""
    reported: set[str] = set()

    def handle_warning(warning: Warning | str, *_: object, **__: object) -> None:
        message = str(warning)
        if failure := re.match(_CACHE_WARNING, message):
            _evict_cache_entries(failure[1])
        elif message not in reported:
            reported.add(message)
            print_message(f"{prefix}: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", RuntimeWarning)
        warnings.filterwarnings("always", _CACHE_WARNING)
        warnings.showwarning = handle_warning  # ty: ignore[invalid-assignment]
        yield


def _evict_cache_entries(function_name: str) -> None:
    """Delete the entries of `function_name`, since JAX never overwrites a truncated entry."""
    with contextlib.suppress(OSError):
        for path in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{function_name}-*"):
            path.unlink()
