"""Speed against other packages. Select benchmarks with --parts; the default is all of them."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import speed_of_kernels, speed_of_models, speed_of_scaling

PARTS = speed_of_kernels.PARTS | speed_of_models.PARTS | speed_of_scaling.PARTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory with admissions.csv and posteriordb/")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=int(np.random.default_rng().integers(10**6)))
    arguments = parser.parse_args()
    print(f"Random sizes come from --seed {arguments.seed}.")
    for name in arguments.parts:
        PARTS[name](np.random.default_rng(arguments.seed), arguments.data)


if __name__ == "__main__":
    main()
