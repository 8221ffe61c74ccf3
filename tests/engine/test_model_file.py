"""The model file holds no image. Its examples are in a separate file."""

import shutil

import pytest
import torch

from fsdet_ext.engine.model_file import StoredExample, StoredModel, read_model_file, remove_examples, write_model_file
from fsdet_ext.errors import FsdetError


def build_model(value=1.0, jpeg=b"private pixels"):
    return StoredModel({"w": torch.full((5000,), value)}, {"classes": ["a"]}, [StoredExample(jpeg, {"boxes": []})])


def test_examples_are_written_beside_the_model_and_never_into_it(tmp_path):
    path = tmp_path / "line.3.safetensors"
    write_model_file(path, build_model())
    assert b"private pixels" not in path.read_bytes()
    assert b"private pixels" in (tmp_path / "line.3.examples.safetensors").read_bytes()
    model = read_model_file(path)
    assert (model.examples, model.info) == (build_model().examples, {"classes": ["a"]})


def test_saving_without_examples_deletes_those_of_the_replaced_model(tmp_path):
    path = tmp_path / "m.safetensors"
    write_model_file(path, build_model())
    write_model_file(path, remove_examples(build_model()))
    assert list(tmp_path.iterdir()) == [path]
    assert "saved without" in read_model_file(path).describe_missing_examples()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: path.unlink(), "m.examples.safetensors, are missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "checksum"),
        (lambda path: shutil.copy(path.with_name("other.examples.safetensors"), path), "another model"),
    ],
)
def test_a_model_opens_without_valid_examples_and_reports_the_cause(tmp_path, change, cause):
    write_model_file(tmp_path / "other.safetensors", build_model(jpeg=b"other pixels"))
    write_model_file(tmp_path / "m.safetensors", build_model())
    change(tmp_path / "m.examples.safetensors")
    model = read_model_file(tmp_path / "m.safetensors")
    assert model.state["w"].sum() == 5000
    assert not model.examples
    assert cause in model.describe_missing_examples()


def test_a_foreign_file_with_the_examples_name_is_not_replaced(tmp_path):
    foreign = tmp_path / "m.examples.safetensors"
    foreign.write_text("notes")
    with pytest.raises(FsdetError, match="not an intact examples file"):
        write_model_file(tmp_path / "m.safetensors", build_model())
    assert foreign.read_text() == "notes"


def test_overwriting_the_file_does_not_change_a_loaded_model(tmp_path):
    write_model_file(tmp_path / "first.safetensors", build_model(1.0))
    write_model_file(tmp_path / "second.safetensors", build_model(2.0))
    model = read_model_file(tmp_path / "first.safetensors")
    with (tmp_path / "first.safetensors").open("r+b") as file:  # in place, as `cp` does
        file.write((tmp_path / "second.safetensors").read_bytes())
    assert model.state["w"].unique().tolist() == [1.0]
