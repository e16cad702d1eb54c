"""Does gradient reversal adapt the supernet? MNIST to MNIST-M, with no target label used.

    python benchmarks/adaptation.py --mnist MNIST --mnist-m MNIST_M --out runs/adaptation

Repeat the command to resume.
"""

import argparse
from pathlib import Path

import pandas as pd
from digit_sets import interval, save_sample

import archferry

IMAGES_PER_DOMAIN = 10_000
CONTROL = "off"
ARMS = {
    "exponential": {"gamma_schedule": "exponential"},
    CONTROL: {"gamma_schedule": "off"},
    # Standardising each domain by its own colours is the cheapest adaptation there is.
    "off-standardised-apart": {"gamma_schedule": "off", "standardise": "apart"},
}
SCALES = {"source_valid_acc": 100, "target_valid_acc": 100, "a_distance": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", required=True)
    parser.add_argument("--mnist-m", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    out = arguments.out
    source = save_sample(arguments.mnist, out / "mnist", IMAGES_PER_DOMAIN, from_end=True)
    target = save_sample(arguments.mnist_m, out / "mnist-m", IMAGES_PER_DOMAIN)
    rows = []
    for seed in range(arguments.seeds):
        for arm, settings in ARMS.items():
            folder = out / f"{arm}-{seed}"
            final = archferry.adapt(source, target, folder, alpha=1, seed=seed, **settings).final
            rows.append({"arm": arm, "seed": seed} | {m: final[m] * SCALES[m] for m in SCALES})
    table = pd.DataFrame(rows).set_index(["arm", "seed"]).sort_index()
    gains = table.drop(CONTROL) - table.loc[CONTROL]
    print(table.round(2).to_string())
    for title, values in (("Mean", table), (f"Difference from {CONTROL}, seed by seed", gains)):
        print(f"\n{title}, with 95 % intervals")
        print(values.groupby("arm").agg(lambda column: interval(column, 2)).to_string())


if __name__ == "__main__":
    main()
