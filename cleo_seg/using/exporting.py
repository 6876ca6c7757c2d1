"""--export: a checkpoint as one file that does what --predict does, without this package and at any size."""

import importlib.util
import io
import json
import logging
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram

from cleo_seg import files, outputs
from cleo_seg.data import InputError
from cleo_seg.errors import printable
from cleo_seg.predict import Segmenter
from cleo_seg.speed.machine import Machine

type Runner = Callable[[Tensor], Tensor]


class Whole(nn.Module):
    """From photos (B, 3, H, W) of any size to scores (B, N, H, W), by way of the network's scale."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.model, self.recipe = segmenter.model, segmenter.recipe

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        shorter: Any = torch.sym_min(height, width)  # `data.network_size`, for sizes that are not known yet
        wanted = self.recipe.crop if self.recipe.scale == "fit" else torch.sym_min(shorter, 2 * self.recipe.crop)
        rows, columns = (opaque(side * wanted // shorter) for side in (height, width))
        levels = images * 255
        for size in ((height, columns), (rows, columns)):  # as Pillow goes about it, in whole levels
            levels = (F.interpolate(levels, size, mode="bilinear", antialias=True) + 0.5).floor()
        return self.model(levels / 255, (height, width))


def opaque(side: Any) -> int:
    """The same number. The exporter would carry its formula through each layer, and demand sizes like its example."""
    side = torch.full((), side, dtype=torch.int64).item()
    torch._check(side > 0)
    return side


def export(args: Namespace, _: Machine) -> None:
    path, kind, inputs = args.export, args.export.suffix.lower(), files.digest(args.checkpoint)
    if kind not in (".onnx", ".pt2"):
        raise InputError(f"{path} must end in .onnx or .pt2")
    if args.device not in (None, "cpu"):
        raise InputError("--device has no effect: the file is written on the CPU, and runs anywhere")
    if path.resolve() == args.checkpoint.resolve():
        raise InputError(f"{path} is the checkpoint: choose another name")
    if kind == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX files are written by onnxscript, which is missing: pip install onnx onnxscript")
    outputs.check(path, inputs, args.redo)
    segmenter = Segmenter(args.checkpoint, Machine("cpu", float32=True))
    whole, sizes = Whole(segmenter).eval(), (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        program = torch.export.export(whole, (torch.zeros(2, 3, 97, 131),), dynamic_shapes=sizes)
        content, runner = (as_pt2 if kind == ".pt2" else as_onnx)(program, json.dumps(segmenter.classes))
    if runner:
        try_out(runner, whole)
    outputs.write(path, content, inputs)
    print(f"{path} takes RGB images (B, 3, H, W) of any size, float32 from 0 to 1.")
    print(printable(f"It gives scores (B, {len(segmenter.classes)}, H, W), whose argmax indexes {segmenter.classes}."))
    if not runner:
        print("It was not tried, as that takes onnxruntime.")


def as_pt2(program: ExportedProgram, classes: str) -> tuple[bytes, Runner]:
    """Less what ties it to this machine: the paths of the source files, and all mention of the CPU as a device."""
    modules: Any = program.graph_module.modules()
    for module in modules:
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
            if node.target == torch.ops.aten._assert_tensor_metadata.default:
                module.graph.erase_node(node)
        module.recompile()
    torch.export.save(program, buffer := io.BytesIO(), extra_files={"classes.json": classes})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def as_onnx(program: ExportedProgram, classes: str) -> tuple[bytes, Runner | None]:
    converted: Any = torch.onnx.export(program, input_names=["images"], output_names=["scores"])
    converted.model.graph.metadata_props.clear()
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of the source files
    converted.model.metadata_props["classes"] = classes
    content = converted.model_proto.SerializeToString()
    if not importlib.util.find_spec("onnxruntime"):
        return content, None
    session = importlib.import_module("onnxruntime").InferenceSession(content)
    return content, lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def try_out(runner: Runner, whole: Whole) -> None:
    """An exporter may bake in what held for its example. So the batch is one, and the photo tiny or square."""
    for size in ((5, 3), (256, 256)):
        images = F.interpolate(torch.rand(1, 3, 5, 5, generator=torch.Generator().manual_seed(0)), size)
        try:
            agreement = (runner(images).argmax(1) == whole(images).argmax(1)).float().mean()
            fault = f"only {agreement:.0%} of its labels are the model's" if agreement < 0.99 else ""
        except Exception as error:  # each runtime has its own kinds
            fault = f"{' '.join(str(error).split()):.200}"
        if fault:
            raise InputError(f"nothing was written, as the exported model fails at {size} ({fault}): upgrade torch")
