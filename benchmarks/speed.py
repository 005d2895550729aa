"""Every speed figure, each beside its peer in one run."""

import argparse
import importlib

import jax
import torch

AREAS = {
    "restore": "benchmarks.imaging.speed",
    "command": "benchmarks.cli.speed",
    "scores": "benchmarks.training.speed",
    "langevin": "benchmarks.sampling.speed",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=AREAS, default=AREAS)
    areas = parser.parse_args().only
    torch.set_default_device("cuda" if jax.default_backend() == "gpu" else "cpu")
    print("| Job | Peer | Ours, s | Peer, s | Times faster |\n|---|---|---|---|---|")
    for area in areas:
        for job, peer, ours, theirs in importlib.import_module(AREAS[area]).time_jobs():
            print(
                f"| {job} | {peer} | {ours:.3g} | {theirs:.4g} | {theirs / ours:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
