"""The time of `scorejax deblur` on a new image size, and of a repeat, which compiles nothing."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage import data

import scorejax as sj
from benchmarks.simulation import degradations
from benchmarks.timing import measure_time

SIZES = (100, 150), (321, 481), (800, 1200)  # The first only warms the compilation cache.


def time_jobs() -> Iterator[tuple[str, str, float, float]]:
    """Yield the name of each job, that of its baseline, and the seconds that each takes."""
    blurred = ndimage.gaussian_filter(data.retina()[300:, 100:] / 255, (1.5, 1.5, 0))
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "scorejax", "deblur", "in.png", "out.png"]
        command += ["--kernel", "gaussian:1.5", "--overwrite", "--quiet"]
        environment = os.environ | {"XDG_CACHE_HOME": directory}
        run_command = partial(subprocess.run, command, cwd=directory, env=environment, check=True)
        for height, width in SIZES:
            y = degradations.add_noise(np.random.default_rng(0), blurred[:height, :width], 0.01)
            sj.write_image(Path(directory, "in.png"), y.clip(0, 1), overwrite=True)
            first_seconds = measure_time(run_command)
            if (height, width) != SIZES[0]:
                job = f"`scorejax deblur`, {width}x{height}, new size"
                yield job, "a repeat", first_seconds, measure_time(run_command)
