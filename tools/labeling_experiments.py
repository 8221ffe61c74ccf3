"""The experiments of docs/select.md.

`select` compares a detector that is refitted with the images of `fsdet select` against one with as many random images.
Finished fits are kept in the work directory and not repeated. `audit` swaps the classes of some labels, and measures
how many of them `fsdet check --model` ranks first.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

import fsdet_ext
from fsdet_ext.apis.detection_predictor import DetectionPredictor
from fsdet_ext.apis.evaluation import evaluate_data
from fsdet_ext.apis.evaluation.records import detect_records, match_class_names
from fsdet_ext.apis.fitting import fit_config, open_fit_config, read_validated_data
from fsdet_ext.apis.labeling.selection import select_images
from fsdet_ext.apis.loading import build_predictor
from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.datasets.domains import Domain, DomainExperiment
from fsdet_ext.datasets.path_names import TEST, TRAIN
from fsdet_ext.datasets.shots import shuffle_records
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.evaluation.label_issues import find_label_issues
from fsdet_ext.files import digest_json, hash_file, read_json, write_json
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.visualization.tables import Table, format_markdown

METHODS = ("initial", "random", "select")
_SWAPPED_FRACTION = 0.1


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    select = subparsers.add_parser("select")
    select.add_argument("datasets", type=Path, nargs="+", help="each with a train and a val or test split")
    select.add_argument("-o", "--work-dir", type=Path, default=Path("work_dirs/labeling_experiments"), metavar="DIR")
    select.add_argument("--shot", type=int, default=2, help="the initial images per class")
    select.add_argument("--count", type=int, default=20, help="the images to add")
    select.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    select.add_argument("--max-unlabeled", type=int, help="choose among only this many images")
    select.add_argument("--holdout", type=float, help="for tuning: score on this fraction of the training images")
    select.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="for `fsdet fit`")
    select.set_defaults(run=compare_selections)
    audit = subparsers.add_parser("audit")
    audit.add_argument("model", type=Path, help="a detector of two or more classes")
    audit.add_argument("data", type=Path, help="its training images that the model has not learned from are audited")
    audit.add_argument("--seeds", type=int, nargs="+", default=list(range(20)))
    audit.set_defaults(run=report_audit)
    args = parser.parse_args(argv)
    args.run(args)


def compare_selections(args: argparse.Namespace) -> None:
    scores_by_dataset = defaultdict(list)
    domains = [Domain(path.resolve()) for path in args.datasets]
    for domain, seed in product(domains, args.seeds):
        scores_by_dataset[domain.root].append(run_draw(domain, seed, args))
    means = {root: np.mean(scores, 0) for root, scores in scores_by_dataset.items()}
    rows = [(root.name, scores) for root, scores in means.items()] + [("mean", np.mean(list(means.values()), 0))]
    cells = [[name, *(f"{value:.1f}" for value in (*scores, scores[2] - scores[1]))] for name, scores in rows]
    caption = f"AP from {args.shot} images per class and {args.count} more, in the mean of {len(args.seeds)} draws"
    print(format_markdown(Table(caption, ["Data", *METHODS, "select - random"], cells)))


def run_draw(domain: Domain, seed: int, args: argparse.Namespace) -> list[float]:
    """Return the AP of each of METHODS."""
    experiment = DomainExperiment(str(domain.root), args.shot, seed, holdout=args.holdout, unlabeled_rest=True)
    split = domain.split_images(experiment)
    unlabeled = shuffle_records(split.unlabeled, f"unlabeled {seed}")[: args.max_unlabeled]
    directory = args.work_dir / f"{experiment.name}_{digest_json([args.count, args.max_unlabeled, args.cfg_options])}"

    def fit_detector(added: Sequence[ImageRecord]) -> Predictor[Any]:
        with open_fit_config("detection", domain.root, None, None, False, args.cfg_options) as cfg:
            stored = fit_config(cfg, UserData(domain.root, boxes={TRAIN: [*split.support, *added]}))
        return build_predictor(stored, directory)

    @cache
    def get_initial_model() -> Predictor[Any]:
        path = directory / "initial.safetensors"
        if not path.exists():
            cast(Any, fit_detector([])).save(path)
        return fsdet_ext.load(path)

    def choose_images(method: str) -> list[ImageRecord]:
        if method != "select":
            return unlabeled[: args.count] if method == "random" else []
        records = {Path(record.path): record for record in unlabeled}
        selection = select_images(get_initial_model(), sorted(records), args.count)
        return [records[candidate.path] for candidate in selection.candidates]

    for method in METHODS:
        if not (directory / f"{method}.json").exists():
            added = choose_images(method)
            model = get_initial_model() if method == "initial" else fit_detector(added)
            metrics, _ = evaluate_data(model, UserData(domain.root, boxes={TEST: split.test}))
            write_json(directory / f"{method}.json", metrics | {"added": [record.path for record in added]})
    return [read_json(directory / f"{method}.json")["overall"]["AP"] for method in METHODS]


def report_audit(args: argparse.Namespace) -> None:
    model = fsdet_ext.load(args.model)
    if not isinstance(model, DetectionPredictor) or len(model.classes) < 2:
        raise SystemExit(f"{args.model} must be a detector of two or more classes.")
    data = read_validated_data(args.data, None, None, task=model.task)
    images, _ = match_class_names(data.list_records(data.get_splits(testing=False)), model.classes)
    images = [image for image in images if hash_file(Path(image.path)) not in model.training_hashes]
    detections = detect_records(model, images)
    recalls = [measure_swap_recall(images, detections, model.classes, model.thresholds, seed) for seed in args.seeds]
    print(f"{100 * fmean(recalls):.0f}% of the swapped labels are in the top 10% (lowest {100 * min(recalls):.0f}%)")


def measure_swap_recall(
    images: Sequence[ImageRecord],
    detections: Sequence[DetectionArrays],
    classes: Sequence[str],
    thresholds: Sequence[float],
    seed: int,
) -> float:
    """Give 10% of the boxes a random other class. Return the fraction of them among as many top issues, of any kind."""
    rng = np.random.default_rng(seed)
    boxes_by_image = [list(image.boxes) for image in images]
    indices = [(image_index, index) for image_index, boxes in enumerate(boxes_by_image) for index in range(len(boxes))]
    swapped_count = max(1, round(_SWAPPED_FRACTION * len(indices)))
    swapped = set()
    for image_index, index in rng.choice(indices, swapped_count, replace=False).tolist():
        box = boxes_by_image[image_index][index]
        label = str(rng.choice([name for name in classes if name != box.label]))
        boxes_by_image[image_index][index] = replace(box, label=label)
        swapped.add((images[image_index].path, label, tuple(round(value, 2) for value in box.xyxy)))
    issues = [
        issue
        for image, boxes, instances in zip(images, boxes_by_image, detections, strict=True)
        for issue in find_label_issues(image.replace_boxes(boxes), instances, classes, thresholds)
    ]
    issues.sort(key=lambda issue: -issue.suspicion)
    return len(swapped & {(issue.path, issue.label, issue.box) for issue in issues[:swapped_count]}) / swapped_count


if __name__ == "__main__":
    main()
