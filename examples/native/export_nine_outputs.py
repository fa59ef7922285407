"""Export the model of ../nine_outputs.py to the folder `nine`, for the examples beside this file.

python examples/native/export_nine_outputs.py [--device cpu] [--folder FOLDER]
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import onnx.parser

import tempra
from tempra.export import write_project

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if one is usable")
    parser.add_argument("--folder", type=Path, default=HERE / "nine")
    args = parser.parse_args()

    model = onnx.parser.parse_model(runpy.run_path(HERE.parent / "nine_outputs.py")["MODEL"])
    weights = np.random.default_rng(0).standard_normal((16, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    engine = tempra.build(model, device=args.device, profiles=[{"batch": (1, 4, 8)}])
    print(f"Exported {write_project(engine, args.folder, name='nine')} to {args.folder}")


if __name__ == "__main__":
    main()
