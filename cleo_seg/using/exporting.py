"""--export: a checkpoint as one file that runs without this package, at any batch and image size."""

import importlib.util
import io
import json
import logging
import warnings
from argparse import Namespace
from contextlib import redirect_stdout

import torch

from cleo_seg import files
from cleo_seg.data import InputError
from cleo_seg.errors import printable
from cleo_seg.predict import Segmenter
from cleo_seg.speed.machine import Machine


def export(args: Namespace, _: Machine) -> None:
    path, kind = args.export, args.export.suffix.lower()
    if kind not in (".onnx", ".pt2"):
        raise InputError(f"{path} must end in .onnx or .pt2")
    if args.device not in (None, "cpu"):
        raise InputError("--device has no effect: the file is written on the CPU, and runs anywhere")
    if path.resolve() == args.checkpoint.resolve():
        raise InputError(f"{path} is the checkpoint: choose another name")
    if kind == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX files are written by onnxscript, which is missing: pip install onnx onnxscript")
    segmenter = Segmenter(args.checkpoint, Machine("cpu", float32=True))
    example, classes = (torch.rand(2, 3, 97, 131),), json.dumps(segmenter.classes)
    sizes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), files.replacing(path) as file:
        program = torch.export.export(segmenter.model, example, dynamic_shapes=sizes)
        if kind == ".pt2":
            torch.export.save(program, file, extra_files={"classes.json": classes})
        else:
            converted = torch.onnx.export(program, input_names=["images"], output_names=["scores"])
            assert converted is not None
            converted.model.metadata_props["classes"] = classes
            file.write(converted.model_proto.SerializeToString())

    recipe = segmenter.recipe
    side = f"of {recipe.crop}" if recipe.scale == "fit" else f"of at most {2 * recipe.crop}"
    print(f"{path} takes RGB images (B, 3, H, W), float32 from 0 to 1, with a shorter side {side}.")
    print(printable(f"It gives scores (B, {len(segmenter.classes)}, H, W), whose argmax indexes {segmenter.classes}."))
