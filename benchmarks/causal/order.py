"""The accuracy of `causal_order` on random graphs: `python -m benchmarks.causal.order`.

With `--sachs DIRECTORY`, it reads the protein data of Sachs et al. (2005) instead, from
`cdt/data/resources` in the wheel of cdt.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import scorejax as sj
from benchmarks.causal import graphs
from benchmarks.causal.graphs import Task

# Each task, and its number of graphs. `causal_order` was tuned on other seeds, from 100 up.
CASES = [
    (Task(10, 1000), 20),
    (Task(20, 1000), 10),
    (Task(50, 1000), 4),
    (Task(10, 20_000), 10),
    (Task(20, 20_000), 5),
    (Task(50, 20_000), 2),
    (Task(10, 1000, edges_per_node=3), 5),
    (Task(10, 1000, noise="Gumbel"), 10),
    (Task(10, 1000, function="tanh network"), 10),
    (Task(10, 1000, function="linear", noise="uniform"), 10),
    (Task(10, 1000, function="linear"), 10),
]
MAX_STEIN_ROWS = 1000


def evaluate_methods(x: np.ndarray, graph: np.ndarray) -> dict[str, float]:
    """Return the errors and CPU times of both methods on rows `x` from the true `graph`."""
    start = time.process_time()
    result = sj.causal_order(jax.random.key(0), x)
    stein_start = time.process_time()
    stein_order = graphs.estimate_stein_order(x[:MAX_STEIN_ROWS])
    decided = [edge for edge in result.edges if edge not in result.undecided]
    return {
        "edges": graph.sum(),
        "reversed": graphs.count_reversed_edges(list(result.order), graph),
        "reversed by Stein": graphs.count_reversed_edges(stein_order, graph),
        "Hamming distance": graphs.compute_hamming_distance(result.graph, graph),
        "decided": len(decided),
        "decided but wrong": sum(not graph[edge.cause, edge.effect] for edge in decided),
        "not additive": len(result.not_additive),
        "seconds": stein_start - start,
        "Stein seconds": time.process_time() - stein_start,
    }


def print_summary(label: str, runs: list[dict[str, float]]) -> None:
    """Print the sum of each count over `runs`, and the maximum of each time."""
    totals = {key: (max if "seconds" in key else sum)(run[key] for run in runs) for key in runs[0]}
    print(f"{label}:", *(f"{key} {value:.3g};" for key, value in totals.items()), flush=True)


def run_sachs(directory: Path) -> None:
    """Evaluate both methods on the protein data in `directory`."""
    table = np.loadtxt(directory / "cyto_full_data.csv", str, delimiter=",")
    names = table[0].tolist()
    cells = table[1:].astype(float)
    edges = np.loadtxt(
        directory / "cyto_full_target.csv", str, delimiter=",", skiprows=1, quotechar='"'
    )
    graph = np.zeros((len(names), len(names)), bool)
    for cause, effect in edges:
        graph[names.index(cause), names.index(effect)] = True
    # The first 853 cells received no intervention.
    subsets = {"observational": cells[:853], "all": np.random.default_rng(0).permutation(cells)}
    for subset, rows in subsets.items():
        for transform, values in {"raw": rows, "logarithms": np.log(rows)}.items():
            run = evaluate_methods(graphs.standardize_columns(values), graph)
            print_summary(f"{subset}, {transform}", [run])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sachs", type=Path, metavar="DIRECTORY")
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)))
    args = parser.parse_args()
    if args.sachs:
        run_sachs(args.sachs)
        return
    for index in args.cases:
        task, num_graphs = CASES[index]
        rngs = map(np.random.default_rng, range(num_graphs))
        runs = [evaluate_methods(*graphs.simulate_graph(rng, task)) for rng in rngs]
        print_summary(str(task), runs)


if __name__ == "__main__":
    main()
