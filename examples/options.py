"""The command-line options that the examples share."""

import argparse
import sys
from pathlib import Path


def parse_arguments(description: str | None) -> argparse.Namespace:
    """Parse the options `--quick` and `--output`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run at a small size")
    default = Path(sys.argv[0]).with_suffix(".png").name
    parser.add_argument("--output", type=Path, default=default, help="the path of the figure")
    return parser.parse_args()
