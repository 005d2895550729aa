import numpy as np
import pytest
from skimage import metrics

import scorejax as sj

rng = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(20, 15), (20, 15, 3)])
@pytest.mark.parametrize("white", [np.float32(1), np.uint8(255)])
def test_metrics_equal_scikit_image(shape, white):
    clean = rng.random(shape)
    x, y = ((v * white).astype(white.dtype) for v in (clean, 0.8 * clean + 0.2 * rng.random(shape)))
    expected = metrics.structural_similarity(
        x, y, data_range=float(white), channel_axis=2 if shape[2:] else None
    )
    assert sj.ssim(y, x) == pytest.approx(expected, abs=1e-5)
    assert sj.psnr(y, x) == pytest.approx(metrics.peak_signal_noise_ratio(x, y), abs=1e-4)
