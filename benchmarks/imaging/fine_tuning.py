"""Fine-tune the embedded prior on text, and compare it with the original on held-out pages.

The held-out pages have different words, and half of them also have different typefaces.
"""

import argparse
import time
from pydoc_data.topics import topics

import jax
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import scorejax as sj

SEEN_FONTS = ("DejaVu Sans", "DejaVu Serif", "cmr10")
UNSEEN_FONTS = ("STIXGeneral", "cmss10", "cmtt10")
WORDS = sorted({word for word in " ".join(topics.values()).split() if word.isalpha()})


def render_page(rng: np.random.Generator, words: list[str], font: str, side: int) -> np.ndarray:
    """Return a grayscale image of `side` pixels with random `words`, dark on a light background."""
    figure = Figure(figsize=(side / 72, side / 72), dpi=72)
    lines = [" ".join(rng.choice(words, side // 20)) for _ in range(side // 10)]
    figure.text(0, 1, "\n".join(lines), va="top", family=font, size=rng.uniform(11, 22))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    ink = rng.uniform(0, 0.25)
    paper = rng.uniform(0.75, 1)
    return (ink + (paper - ink) * np.asarray(canvas.buffer_rgba())[..., 0] / 255).astype(np.float32)


def evaluate_denoising(prior: sj.ImagePrior, pages: list[np.ndarray]) -> list[float]:
    """Return the mean PSNR of `prior`'s denoiser at the noise levels 15, 25 and 50 of 255."""
    rng = np.random.default_rng(0)
    psnrs = []
    for clean in pages:
        noise = rng.standard_normal(clean.shape, np.float32)
        results = [prior.denoise(clean + n / 255 * noise, n / 255) for n in (15, 25, 50)]
        psnrs.append([-10 * np.log10(np.mean((x.clip(0, 1) - clean) ** 2)) for x in results])
    return np.mean(psnrs, axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    num_steps = parser.parse_args().steps

    rng = np.random.default_rng(0)
    training = [render_page(rng, WORDS[::2], font, 256) for font in SEEN_FONTS * 8]
    held_out = {
        name: [render_page(rng, WORDS[1::2], font, 96) for font in fonts * 2]
        for name, fonts in (("seen typefaces", SEEN_FONTS), ("unseen typefaces", UNSEEN_FONTS))
    }
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    tuned, _ = sj.train_image_prior(jax.random.key(0), training, num_steps=num_steps, progress=True)
    wall_time = time.perf_counter() - wall_start
    cpu_time = time.process_time() - cpu_start
    print(f"{num_steps} steps and compilation: {wall_time:.0f} s, {cpu_time:.0f} core-seconds\n")

    print("| Held-out pages | Prior | Denoise 15 | Denoise 25 | Denoise 50 |\n" + "|---" * 5 + "|")
    for name, pages in held_out.items():
        for label, prior in (("embedded", sj.image_prior()), ("fine-tuned", tuned)):
            psnrs = evaluate_denoising(prior, pages)
            print(f"| {name} | {label} |", *(f"{psnr:.2f} |" for psnr in psnrs))


if __name__ == "__main__":
    main()
