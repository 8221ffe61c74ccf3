"""A project's labeling config: the control that shows the model's results, and the class of each of its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import normalize_class_name

Result = dict[str, Any]  # an item of an annotation's or a prediction's `result`

_PERCENT = 100


@dataclass(frozen=True)
class LabelingConfig:
    image_name: str  # of the <Image> tag
    data_key: str  # of the image in a task's data
    control_name: str
    control_type: str  # "rectanglelabels", "labels" or "choices"
    rectangle_name: str | None  # of the <Rectangle> tag that goes with "labels"
    class_by_label: Mapping[str, str]  # a label is spelled as in results: its alias, or else its value

    def get_image_location(self, data: Mapping[str, Any]) -> str:
        location = data.get(self.data_key)
        if not isinstance(location, str):
            raise FsdetError(f"Its data has no image under {self.data_key!r}.")
        return location

    def list_missing_classes(self, classes: Sequence[str]) -> list[str]:
        return [name for name in classes if name not in self.class_by_label.values()]

    def select_results(self, results: Sequence[Result]) -> list[Result]:
        """Return the results of this control."""
        names = (self.control_name, self.rectangle_name or self.control_name)
        return [result for result in results if result.get("from_name") in names]

    def format_prediction(self, prediction: Any, image_size: tuple[int, int]) -> tuple[list[Result], float]:
        """Return the results and the mean score for what a predictor returns. Classes without a label are omitted."""
        label_by_class = {name: label for label, name in reversed(list(self.class_by_label.items()))}
        items = [prediction] if self.control_type == "choices" else prediction
        items = [item for item in items if item["label"] in label_by_class]
        results = []
        for index, item in enumerate(items):
            common = {"id": f"fsdet{index}", "to_name": self.image_name, "score": item["score"]}
            geometry = {}
            if "box" in item:
                common |= {"original_width": image_size[0], "original_height": image_size[1], "image_rotation": 0}
                geometry = _format_box(item["box"], image_size)
            if self.rectangle_name:
                results.append(common | {"from_name": self.rectangle_name, "type": "rectangle", "value": geometry})
            value = geometry | {self.control_type: [label_by_class[item["label"]]]}
            results.append(common | {"from_name": self.control_name, "type": self.control_type, "value": value})
        return results, sum(item["score"] for item in items) / max(1, len(items))


def parse_labeling_config(text: str, task: str, classes: Sequence[str]) -> LabelingConfig:
    """Of the controls that suit a model of `task`, return the first of those with labels for the most `classes`."""
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise FsdetError(f"The labeling config is not valid XML: {error}.") from error
    data_keys = {
        image.get("name"): image.attrib["value"].removeprefix("$")
        for image in root.iter("Image")
        if "name" in image.attrib and "value" in image.attrib
    }
    rectangle_names = {tag.get("toName"): tag.get("name") for tag in root.iter("Rectangle")}
    configs = []
    for control in root.iter():
        image_name = control.get("toName", "")
        rectangle_name = rectangle_names.get(image_name) if control.tag == "Labels" else None
        if task == "detection":
            is_suitable = control.tag == "RectangleLabels" or rectangle_name is not None
        else:
            is_suitable = control.tag == "Choices" and control.get("perRegion", "").lower() != "true"
        if is_suitable and image_name in data_keys:
            configs.append(
                LabelingConfig(
                    image_name=image_name,
                    data_key=data_keys[image_name],
                    control_name=control.get("name", ""),
                    control_type=control.tag.lower(),
                    rectangle_name=rectangle_name,
                    class_by_label=_match_labels(control, classes),
                )
            )
    if not configs:
        tag = "RectangleLabels" if task == "detection" else "Choices"
        raise FsdetError(f"The model is for {task}, so the labeling config needs <{tag}> on an <Image value=...>.")
    return min(configs, key=lambda config: len(config.list_missing_classes(classes)))


def _match_labels(control: ElementTree.Element, classes: Sequence[str]) -> dict[str, str]:
    """A label stands for the class that its value, alias or `predicted_values` names. Otherwise it is a new class."""
    class_by_key = {normalize_class_name(name): name for name in classes}
    class_by_label = {}
    for tag in (*control.iter("Label"), *control.iter("Choice")):
        value = tag.get("value", "")
        names = value, tag.get("alias", ""), *tag.get("predicted_values", "").split(",")
        matches = (class_by_key[key] for key in map(normalize_class_name, names) if key in class_by_key)
        if value.strip():
            class_by_label[tag.get("alias") or value] = next(matches, value.strip())
    return class_by_label


def _format_box(box: Sequence[float], image_size: tuple[int, int]) -> dict[str, float]:
    """Label Studio rejects a whole prediction if one coordinate lies outside 0 to 100 percent."""
    x1, y1, x2, y2 = (min(max(value / size, 0), 1) * _PERCENT for value, size in zip(box, image_size * 2, strict=True))
    return {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
