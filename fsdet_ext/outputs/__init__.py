"""The rule for what a command may replace. docs/outputs.md describes it for users.

No command overwrites an input, or a file that it was not told to write and that is not its unedited output.

A file that the user named may be replaced, unless it is an input::

    check_output_file(args.output, inputs=[args.model])

In a directory that the user named, the command claims its files before the work starts::

    with open_output_directory(
        args.output,
        owner="stream",
        inputs=[args.model, *videos],
        names=["model.safetensors", "predictions.json"],
        patterns=["*.detections.mp4"],
        adopt=lambda path: has_version_1_state,
    ) as output:
        write_model_file(args.output / "model.safetensors", model)
        output.remove([args.output / "metrics.json"])  # only if it is an unedited output of "stream"

Every `files.atomic_write` of a claimed file, from any thread, is checked and recorded in the directory's manifest, so
writers need no reference to `output`. Files that are not claimed, such as private state, are written as usual.
"""

from fsdet_ext.outputs.checks import InputFiles, check_output_file
from fsdet_ext.outputs.directory import OutputDirectory, open_output_directory

__all__ = ["InputFiles", "OutputDirectory", "check_output_file", "open_output_directory"]
