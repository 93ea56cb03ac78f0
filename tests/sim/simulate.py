"""Runs the simulator: `python -m tests.sim.simulate --requests 1000000`, or `--seed N` to replay one run."""

import argparse
import logging
import sys
from functools import partial
from multiprocessing import Pool

from tests.sim.coverage import Coverage
from tests.sim.fleet import Fleet
from tests.sim.world import BlockWorld, World

REQUESTS_PER_SEED = 100


def kind_of_world(seed):
    if seed % 16 == 4:
        return BlockWorld
    return Fleet if seed % 2 else World


def run_seed(seed):
    coverage = Coverage()
    log = logging.getLogger("headrace")
    level = log.level
    log.setLevel(logging.CRITICAL)  # planted step failures would each log a traceback
    try:
        return kind_of_world(seed)(seed, coverage).run(REQUESTS_PER_SEED), coverage
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.sim.simulate --seed {seed}")
        raise
    finally:
        log.setLevel(level)


def simulate(requests, first_seed=0, map_seeds=map):
    """Returns how many requests ran, and what they covered."""
    total, coverage = 0, Coverage()
    seeds = range(first_seed, first_seed - (-requests // REQUESTS_PER_SEED))
    for made, reached in map_seeds(run_seed, seeds):
        total += made
        coverage.update(reached)
    return total, coverage


def covering_seeds(seeds, map_seeds=map):
    """Returns a few of `seeds` that together cover as much as all of them do."""
    runs = zip(seeds, map_seeds(run_seed, seeds), strict=True)
    reached = {seed: set(Coverage().missing()) - set(coverage.missing()) for seed, (_, coverage) in runs}
    left, chosen = set().union(*reached.values()), []
    while left:
        chosen.append(max(reached, key=lambda seed: len(reached[seed] & left)))
        left -= reached[chosen[-1]]
    return sorted(chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run this seed alone")
    parser.add_argument("--jobs", type=int, help="processes (one for each core)")
    parser.add_argument("--cover", type=int, metavar="N", help="print a few of the first N seeds that cover as much")
    args = parser.parse_args()
    if args.seed is not None:
        print(f"Seed {args.seed}: {run_seed(args.seed)[0]} requests, no fault found.")
        return
    with Pool(args.jobs) as pool:
        if args.cover:
            print(covering_seeds(range(args.cover), pool.imap))
            return
        total, coverage = simulate(args.requests, args.first_seed, partial(pool.imap, chunksize=10))
    print(f"{coverage.table()}\n{total:,} requests, no fault found.")
    if missing := coverage.missing():
        sys.exit(f"Never reached: {', '.join(f'{event.name} in {kind.name}' for kind, event in missing)}")


if __name__ == "__main__":
    main()
