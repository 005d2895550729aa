"""Fit the logistic regression that predicts whether an estimated kernel improves its image.

Each simulated blur is restored with that check disabled, and cached in the directory CASES, so that
a run can be resumed. The weights are written to `scorejax/data/blur_check.json`.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import scorejax as sj
from benchmarks.imaging.blind import compute_aligned_psnr, deblur
from benchmarks.simulation.degradations import LUMA, crop_center, read_photo
from benchmarks.simulation.imperfect_blurs import simulate_blurred_photo
from scorejax.imaging.blind import validation
from scorejax.imaging.blind.multiscale import trim_kernel
from scorejax.imaging.blind.unknown_blur import convert_to_grayscale

WEIGHTS_PATH = Path(__file__).parents[1] / "scorejax" / "data" / "blur_check.json"
MAX_CASE_WEIGHT_DB = 3.0  # A case is weighted by its gain or loss, up to this.
NUM_REUSED_IMAGES = 260  # These give a second, harder case: smaller, or with a longer blur.


def iterate_images(directory: Path) -> Iterator[tuple[int, np.ndarray, float]]:
    """Yield a seed, a sharp grayscale image, and the maximum length of its blur in pixels."""
    for index, path in enumerate(sorted(directory.iterdir())):
        image = read_photo(path)
        if image.ndim == 3:
            image = image @ LUMA
        if image.shape[0] > image.shape[1]:
            image = image.T
        height, width = image.shape
        if height < 256:
            continue
        is_large = index % 5 == 0 and height >= 320 and width >= 480
        crop = image[:320, :480] if is_large else crop_center(image, 256)
        yield index, crop, len(crop) / 10
        if index < NUM_REUSED_IMAGES:
            side = (96, 128, 176, 256)[index % 4]
            yield 1000 + index, crop_center(image, side), side / 6.5


def simulate_cases(image_directory: Path, case_directory: Path) -> None:
    """Save each blurred image with its estimated kernel and its gain, which is 0 if unchanged."""
    for seed, sharp, max_length in iterate_images(image_directory):
        path = case_directory / f"{seed}.npz"
        if path.exists():
            continue
        y = simulate_blurred_photo(np.random.default_rng(seed), sharp, max_length).astype(
            np.float32
        )
        with mock.patch.object(validation, "compute_log_odds", return_value=np.inf):
            result, _, _ = deblur(y)
        assert isinstance(result.operator, sj.Blur)
        gain = compute_aligned_psnr(np.asarray(result.x), sharp) - compute_aligned_psnr(y, sharp)
        np.savez(path, y=y, kernel=result.operator.kernel, gain=gain * (result.num_steps > 0))


def fit_weights(features: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the weight of each column of `features`, followed by the intercept."""
    scaler = StandardScaler()
    model = LogisticRegression(alpha=3.0)
    case_weights = abs(gains).clip(0, MAX_CASE_WEIGHT_DB)
    pipeline = make_pipeline(scaler, model)
    pipeline.fit(features, gains > 0, logisticregression__sample_weight=case_weights)
    weights = model.coef_[0] / scaler.scale_
    return np.r_[weights, model.intercept_ - weights @ scaler.mean_]


def print_cross_validation(features: np.ndarray, gains: np.ndarray) -> None:
    """Print the gains of the cases, binned by their log odds under 8-fold cross-validation."""
    log_odds = np.zeros(len(gains))
    for training, held_out in KFold(8, shuffle=True, random_state=0).split(features):
        weights = fit_weights(features[training], gains[training])
        log_odds[held_out] = features[held_out] @ weights[:-1] + weights[-1]
    print(f"{len(gains)} cases, by their held-out log odds:")
    for low, high in pairwise((-np.inf, -1, 0, 1, 2, np.inf)):
        binned = gains[(low < log_odds) & (log_odds <= high)]
        summary = f"{len(binned)} gain {binned.mean():.2f} dB; {sum(binned < -1)} lose over 1"
        print(f"{low} to {high}: {summary}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("cases", type=Path)
    args = parser.parse_args()
    args.cases.mkdir(exist_ok=True)
    simulate_cases(args.images, args.cases)
    cases = [case for case in map(np.load, sorted(args.cases.iterdir())) if case["gain"]]
    gains = np.array([case["gain"] for case in cases])
    inputs = ((*convert_to_grayscale(case["y"]), trim_kernel(case["kernel"])) for case in cases)
    features = np.array([validation.compute_features(*arguments) for arguments in inputs])
    print_cross_validation(features, gains)
    WEIGHTS_PATH.write_text(json.dumps(fit_weights(features, gains).round(4).tolist()) + "\n")


if __name__ == "__main__":
    main()
