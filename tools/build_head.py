"""Extracts the head from which `fsdet fit` starts from a frozen detector's base stage. See docs/fit.md."""

import argparse
from pathlib import Path

from fsdet_ext.apis.detection.fit.base_heads import PATH, PREFIX
from fsdet_ext.engine.model_file import StoredModel, read_model_file, write_model_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "base", type=Path, help="the model.safetensors of the base stage, whose directory `fsdet train` logs"
    )
    model = read_model_file(parser.parse_args().base)
    state = {name: tensor.half() for name, tensor in model.state.items() if name.startswith(PREFIX)}
    credit = "Trained on PASCAL VOC 2007 (Everingham, Van Gool, Williams, Winn and Zisserman)."
    write_model_file(PATH, StoredModel(state, {**model.info, "credit": credit}))
    print(f"{PATH}: {PATH.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
