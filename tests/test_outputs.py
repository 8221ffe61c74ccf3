"""The rule for what a command may replace, at the level of `fsdet_ext.outputs` and `fsdet_ext.files`."""

import os
import subprocess
import sys

import pytest

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write, check_writable, write_text
from fsdet_ext.outputs import check_output_file, open_output_directory
from fsdet_ext.outputs.manifest import FILE_NAME as MANIFEST_NAME


def write_result(directory, text, owner="eval", **options):
    with open_output_directory(directory, owner, names=["result.txt"], **options):
        write_text(directory / "result.txt", text)
    return directory / "result.txt"


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_named_output_may_replace_any_file_but_an_input(tmp_path, link):
    for name in ("input", "other"):
        (tmp_path / name).write_text(name)
    link(tmp_path / "input", tmp_path / "alias")
    check_output_file(tmp_path / "other", [tmp_path / "input"])
    with pytest.raises(FsdetError, match="alias is an input"):
        check_output_file(tmp_path / "alias", [tmp_path / "input"])


def test_a_command_replaces_its_unedited_output_after_the_directory_is_moved(tmp_path):
    write_result(tmp_path / "first", "old")
    directory = (tmp_path / "first").rename(tmp_path / "second")
    assert write_result(directory, "new").read_text() == "new"
    assert list_names(directory) == [MANIFEST_NAME, "result.txt"]


def test_inputs_and_edited_or_foreign_files_are_rejected_before_the_work(tmp_path):
    path = write_result(tmp_path, "old")
    for options, message in [({"inputs": [path]}, "is an input"), ({"owner": "train"}, "output of `fsdet eval`")]:
        with pytest.raises(FsdetError, match=message):
            write_result(tmp_path, "new", **options)
    path.write_text("edited")
    with pytest.raises(FsdetError, match="has changed"), open_output_directory(tmp_path, "eval", patterns=["*.txt"]):
        pytest.fail("The work started.")
    with pytest.raises(FsdetError, match="has changed"):
        write_result(tmp_path, "new", adopt=lambda path: True)
    (tmp_path / MANIFEST_NAME).unlink()
    with pytest.raises(FsdetError, match="was not written by"):
        write_result(tmp_path, "new")
    assert path.read_text() == "edited"
    assert write_result(tmp_path, "new", adopt=lambda path: True).read_text() == "new"


def test_a_file_that_appears_during_the_run_is_not_overwritten(tmp_path):
    with open_output_directory(tmp_path, "eval", names=["result.txt"]) as output:
        (tmp_path / "result.txt").write_text("notes")
        with pytest.raises(FsdetError, match="was not written by"):
            write_text(tmp_path / "result.txt", "new")
        assert output.remove([tmp_path / "result.txt"]) == 0
    assert (tmp_path / "result.txt").read_text() == "notes"


def test_a_directory_is_locked_while_a_command_runs(tmp_path):
    with open_output_directory(tmp_path, "predict"), pytest.raises(FsdetError, match="Another fsdet command"):
        write_result(tmp_path, "new")
    assert list_names(tmp_path) == []


def test_a_kill_between_the_record_and_the_rename_leaves_a_replaceable_file(tmp_path):
    path = write_result(tmp_path / "out", "old")
    (tmp_path / "new").write_text("new")
    for _ in range(2):
        with open_output_directory(path.parent, "eval", names=[path.name]) as output:
            output.before_replace(path, tmp_path / "new")
        with (path.parent / MANIFEST_NAME).open("a") as manifest:
            manifest.write('{"name": "truncated')
    assert write_result(path.parent, "newer").read_text() == "newer"


KILLED_WRITER = """
import os, pathlib, sys
from fsdet_ext.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as partial_path:
    partial_path.with_name(".tmpAbC123").write_bytes(bytes(1000))  # as safetensors does
    os._exit(9)
"""


def test_the_next_run_removes_a_killed_writers_files_and_not_a_live_writers(tmp_path):
    with atomic_write(tmp_path / "live") as partial_path:
        partial_path.write_text("complete")
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "model"]).returncode == 9
        (tmp_path / f".model.safetensors.{'a' * 32}.partial").write_text("left by release 0.1.0")
        (tmp_path / ".notes.partial").touch()
        check_writable(tmp_path)
    assert list_names(tmp_path) == [".notes.partial", "live"]
    assert (tmp_path / "live").read_text() == "complete"
