"""The experiments of docs/stream_results.md. Finished runs are kept in the work directory and not repeated."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from types import ModuleType

from streams import portals, real

from fsdet_ext.data.portals import TEST_SEEDS
from fsdet_ext.files import write_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=("portals", *real.SETS))
    parser.add_argument("-o", "--work-dir", type=Path, default=Path("work_dirs/stream_experiments"), metavar="DIR")
    parser.add_argument("--data", type=Path, metavar="DIR", help="holds neu-det and domains")
    parser.add_argument("--seeds", type=int, nargs="+", default=TEST_SEEDS, help="tune on other seeds")
    parser.add_argument("--shots", type=int, nargs="+", help="default: 10, 50 and 100 portals; 2 real images per class")
    parser.add_argument("--holdout", action="store_true", help="for tuning: score real sets on training images")
    parser.add_argument("--variants", nargs="+", help="default: all")
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent runs")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="for `fsdet stream`")
    parser.add_argument("--fit-options", nargs="+", default=[], metavar="KEY=VALUE", help="for `fsdet fit`")
    args = parser.parse_args()
    if args.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    modules: dict[str, ModuleType] = {name: portals if name == "portals" else real for name in args.sets}
    experiments = [
        (name, shot, variant)
        for name, module in modules.items()
        for shot, variant in product(args.shots or module.SHOTS, module.VARIANTS)
        if variant in (args.variants or [variant])
    ]
    # By variant, so that concurrent runs seldom wait for the same first training.
    experiments.sort(key=lambda experiment: modules[experiment[0]].VARIANTS.index(experiment[2]))
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as executor:
        futures = {
            (name, *settings): [
                executor.submit(modules[name].run_experiment, args, name, *settings, seed) for seed in args.seeds
            ]
            for name, *settings in experiments
        }
        results = {" ".join(map(str, key)): [future.result() for future in futures[key]] for key in sorted(futures)}
    write_json(args.work_dir / "results.json", results)
    for name, runs in results.items():
        print(name)
        for metric in runs[0]:
            values = [run[metric] for run in runs if metric in run]
            if len(values) == len(runs):
                print(f"  {metric} {fmean(values):.3f} ({' '.join(f'{value:.3g}' for value in values)})")


if __name__ == "__main__":
    main()
