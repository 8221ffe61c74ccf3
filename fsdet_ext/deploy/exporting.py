"""`fsdet export` and `model.export`: write a model as ONNX, checked against PyTorch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.apis.loading import build_predictor
from fsdet_ext.apis.predictor import validate_score_threshold
from fsdet_ext.apis.tasks import get_task
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.deploy import agreement
from fsdet_ext.deploy.onnx_export import ExportSpec, trace_stages
from fsdet_ext.deploy.runtime.metadata import CANDIDATE_NAMES, PRECISIONS, OnnxMetadata
from fsdet_ext.deploy.sample_images import collect_images, generate_images
from fsdet_ext.engine.model_file import StoredModel, get_examples_path
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.files import atomic_write
from fsdet_ext.outputs import check_output_file

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

    from fsdet_ext.apis.torch_predictor import TorchPredictor

log = logging.getLogger(__name__)

_PACKAGES = "onnx", "onnxscript", "onnxruntime"
_MAX_CHECK_IMAGES = {"fp32": 8, "fp16": 8, "int8": 32}
_MAX_CALIBRATION_IMAGES = 32
_MIN_SPLIT_IMAGES = 16  # fewer serve for both the calibration and the check
_ONNXRUNTIME_ERROR_LEVEL = 3


def export_model(
    stored: StoredModel,
    source: Path,
    output: Path,
    *,
    batch: bool = False,
    precision: str = "fp32",
    score_threshold: float | None = None,
    check_on: Path | None = None,
    calibrate_on: Path | None = None,
    device: str | None = None,
) -> dict[str, float]:
    """Write `stored`, the model in `source`, as ONNX if it agrees with PyTorch. Return the figures of that check.

    Args:
        batch: Give the input and the outputs a leading batch axis of any length.
        precision: "fp32", "fp16" or "int8", for the network. Resizing, decoding and NMS stay in fp32.
        score_threshold: Replaces the model's thresholds.
        check_on: A directory of images for the check, in place of the model's examples.
        calibrate_on: Likewise, for the activation ranges of int8.
        device: Where the PyTorch model of the check runs; by default on the CPU, as the trace does.
    """
    _validate_options(output, batch, precision, calibrate_on)
    check_output_file(output, [source, get_examples_path(source)])
    tile = stored.info.get("tile", 0)
    stored = set_score_threshold(replace(stored, info={**stored.info, "tile": 0}), score_threshold)
    model = build_predictor(stored, source, "cpu", "fp32")
    calibration_images, check_images = _choose_images(model, tile, precision, check_on, calibrate_on)
    exporter = get_task(model.task).get_exporter()
    reference_model = build_predictor(stored, source, device, "fp32") if device else model
    reference = exporter.compute_reference(reference_model, check_images)
    metadata = replace(OnnxMetadata.from_predictor(model, precision=precision), tile=tile)
    spec = exporter.build_export_spec(model)

    log.info("Tracing the model. This takes a minute or two.")
    content = _serialize_model(spec, metadata, batch, calibration_images)
    session = _create_session(content)
    outputs = [_run_session(session, _to_input(image, model.intensity), batch) for image in check_images]
    _check_figures(figures := exporter.measure_agreement(reference, outputs), precision, len(check_images))
    with atomic_write(output) as partial_path:
        partial_path.write_bytes(content)
    log.info("Wrote %s (%s, %.1f MB).", output, precision, len(content) / 1e6)
    if model.intensity:
        log.info("Its input is float32: the raw pixel values, in the units of the training images.")
    return figures


def set_score_threshold(stored: StoredModel, score_threshold: float | None) -> StoredModel:
    if score_threshold is None:
        return stored
    validate_score_threshold(score_threshold)
    metadata = stored.info.copy()
    metadata["score_threshold"] = score_threshold
    if "class_thresholds" in metadata:
        metadata["class_thresholds"] = [score_threshold] * len(metadata["classes"])
    return replace(stored, info=metadata)


def _validate_options(output: Path, batch: object, precision: str, calibrate_on: Path | None) -> None:
    if output.suffix != ".onnx":
        raise FsdetError(f"The output must be an .onnx file, not {output}.")
    if not isinstance(batch, bool):
        raise FsdetError(f"batch must be True or False, not {batch!r}. The batch axis takes any length.")
    validate_choice("precision", precision, PRECISIONS)
    if calibrate_on and precision != "int8":
        raise FsdetError(f"--calibrate-on applies only to --precision int8, not to {precision}. Remove the option.")
    missing_packages = [name for name in _PACKAGES if not find_spec(name)]
    if missing_packages:
        raise FsdetError(
            f"Export needs {missing_packages[0]}. Run `pip install {' '.join(_PACKAGES)}`. If pip has no onnxruntime "
            "for your Python version, export under Python 3.14: model files are independent of it."
        )


def _choose_images(
    model: TorchPredictor[Any], tile: int, precision: str, check_on: Path | None, calibrate_on: Path | None
) -> tuple[list[Image.Image], list[Image.Image]]:
    """Return the images for the calibration and for the check. Generated ones lie outside of the calibrated ranges."""
    check_count = _MAX_CHECK_IMAGES[precision]
    if precision != "int8":
        return [], collect_images(model, check_on, tile, check_count) + generate_images()
    if model.task != "detection" or not model.stored.examples:
        check_on, calibrate_on = check_on or calibrate_on, calibrate_on or check_on
    if check_on != calibrate_on:
        calibration_images = collect_images(model, calibrate_on, tile, _MAX_CALIBRATION_IMAGES)
        return calibration_images, collect_images(model, check_on, tile, check_count)
    images = collect_images(model, check_on, tile, _MAX_CALIBRATION_IMAGES + check_count)
    if not images:
        raise FsdetError("int8 needs calibration images, and this model has no examples. Pass --calibrate-on DIR.")
    return (images[::2], images[1::2]) if len(images) >= _MIN_SPLIT_IMAGES else (images, images)


def _serialize_model(
    spec: ExportSpec, metadata: OnnxMetadata, batch: bool, calibration_images: Sequence[Image.Image]
) -> bytes:
    import onnx

    from fsdet_ext.deploy.composition import join_stages

    candidate_names = [CANDIDATE_NAMES[name] for name in spec.output_names if name in CANDIDATE_NAMES]
    stages = trace_stages(spec, [*spec.output_names, *candidate_names], metadata.intensity, batch)
    if metadata.precision == "fp16":
        from fsdet_ext.deploy.precision import convert_to_fp16

        stages = replace(stages, network=convert_to_fp16(stages.network))
    elif metadata.precision == "int8":
        from fsdet_ext.deploy.precision import quantize_to_int8

        log.info("Calibrating on %d images.", len(calibration_images))
        input_session = _create_session(stages.input.SerializeToString())
        preprocess_session = _create_session(stages.preprocess.SerializeToString())
        names = [value.name for value in stages.input.graph.output]

        def preprocess_image(image: Image.Image) -> dict[str, NDArray[Any]]:
            pixels = _to_input(image, metadata.intensity)
            inputs = dict(
                zip(names, input_session.run(None, {"image": pixels[None] if batch else pixels}), strict=True)
            )
            return {"network_input": preprocess_session.run(None, inputs | {"levels": np.asarray(image)})[0]}

        stages = replace(stages, network=quantize_to_int8(stages.network, map(preprocess_image, calibration_images)))
    onnx_model: ModelProto = join_stages(stages, spec.output_names, batch)
    onnx.helper.set_model_props(onnx_model, metadata.to_properties())
    content: bytes = onnx_model.SerializeToString()
    onnx.checker.check_model(content)
    return content


def _create_session(content: bytes) -> InferenceSession:
    from fsdet_ext.compat.onnx_runtime import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONNXRUNTIME_ERROR_LEVEL
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _to_input(image: Image.Image, intensity: IntensityMapping | None) -> NDArray[Any]:
    levels = np.asarray(image)
    return intensity.invert(levels) if intensity else levels


def _run_session(session: InferenceSession, pixels: NDArray[Any], batch: bool) -> list[NDArray[Any]]:
    """In a batch the image follows its mirror image, so that a result from another index would fail the check."""
    if not batch:
        return session.run(None, {"image": pixels})
    return [output[1] for output in session.run(None, {"image": np.stack([pixels[:, ::-1], pixels])})]


def _check_figures(figures: dict[str, float], precision: str, image_count: int) -> None:
    if not figures:
        message = f"The model detects nothing in the {image_count} images of the check, so the export is unchecked."
        if precision == "int8":
            raise FsdetError(f"{message} Nothing was written. Pass --check-on DIR, with images of its classes.")
        log.warning("%s Pass --check-on DIR, with images of its classes.", message)
        return
    summary = f"Against PyTorch's results on {image_count} images: {agreement.format_figures(figures)}."
    violated_limits = agreement.find_violated_limits(figures, precision)
    if violated_limits:
        advice = "" if precision == "fp32" else " Export at a higher --precision."
        raise FsdetError(
            f"{summary} The limits for {precision} are {agreement.format_figures(violated_limits)}, "
            f"so nothing was written.{advice}"
        )
    log.info("%s", summary)
