"""Running a .pt2 file from `torch.export.save`, without running code from it.

`torch.export.load` unpickles parts of the file and evaluates others as Python. This reads only the
graph's JSON and the weights' raw bytes, and calls only operators that compute on tensors.
"""

import json
import operator
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import InputError
from .exported import TRAINING_FLAGS, refuse_training

# By their numbers in the file.
_DTYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64}
_DTYPES |= {6: torch.half, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16}
_LAYOUTS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}

# These are allowed beside the operators that torch tags as core or pointwise, and views.
_LAYERS = """
    _native_batch_norm_legit_no_training _softmax _to_copy adaptive_avg_pool2d adaptive_max_pool2d
    arange baddbmm batch_norm conv1d conv2d conv_transpose2d dropout einsum feature_dropout flatten
    group_norm hardsigmoid hardswish instance_norm layer_norm linalg_norm linalg_vector_norm linear
    log_softmax matmul max max_pool2d mean min new_ones new_zeros norm ones pad pixel_shuffle
    pixel_unshuffle prelu relu6 rms_norm roll scaled_dot_product_attention softmax stack std sum
    type_as upsample_bicubic2d upsample_bilinear2d upsample_nearest2d var zeros zeros_like
"""
_ON_SIZES = {f"_operator.{name}" for name in ("add", "sub", "mul", "floordiv", "mod")}
_CHECKS = ("torch.ops.aten._assert", "torch.ops.aten.sym_constrain")


class SavedProgram(nn.Module):
    """The graph in a .pt2 file, from one image tensor to its outputs: a dict, or else a list.

    Attributes:
        batch_size: The one batch size that it takes; None if it takes any.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            with zipfile.ZipFile(path) as archive:
                (root,) = zipfile.Path(archive).iterdir()
                self._read(root)
        except InputError:
            raise
        except Exception as error:  # a damaged file can raise nearly anything
            cause = f"{path} is not a face model from this torch's torch.export.save: {error!r}"
            raise InputError(cause) from error

    def _read(self, root: zipfile.Path) -> None:
        module = json.loads((root / "models/model.json").read_bytes())["graph_module"]
        graph, stored = module["graph"], _stored(root, "weights") | _stored(root, "constants")
        self.weights, self.weight_names, images = nn.ParameterList(), [], []
        for specification in module["signature"]["input_specs"]:
            ((kind, given),) = specification.items()
            if kind == "user_input":
                images.append(given["arg"]["as_tensor"]["name"])
            else:
                self.weight_names.append(given["arg"]["name"])
                self.weights.append(nn.Parameter(stored[given[f"{kind}_name"]], False))
        (self.image_name,) = images
        self.batch_size = graph["tensor_values"][self.image_name]["sizes"][0].get("as_int")

        self.steps = []
        for node in graph["nodes"]:
            if not node["target"].startswith(_CHECKS):
                _operator(node["target"])
                inputs = node["inputs"]
                if any(i["name"] in TRAINING_FLAGS and i["arg"].get("as_bool") for i in inputs):
                    refuse_training()
                self.steps.append((node["target"], inputs, node["outputs"]))
        self.outputs = [spec["user_output"]["arg"] for spec in module["signature"]["output_specs"]]
        tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        keys = json.loads(tree["context"]) if str(tree["type"]).lower().endswith("dict") else None
        self.keys = keys and list(dict(zip(keys, self.outputs, strict=True)))  # none is nested

    def forward(self, pixels: Tensor) -> dict[str, Any] | list[Any]:
        values: dict[str, Any] = dict(zip(self.weight_names, self.weights, strict=True))
        values[self.image_name] = pixels

        def value(argument: dict[str, Any]) -> Any:
            ((kind, content),) = argument.items()
            match kind.removeprefix("as_"):
                case "none":
                    return None
                case "tensor":
                    return values[content["name"]]
                case "name":
                    return values[content]
                case "tensors":
                    return [values[item["name"]] for item in content]
                case "sym_int" | "optional_tensor":
                    return value(content)
                case "sym_ints" | "optional_tensors":
                    return [value(item) for item in content]
                case "float":
                    return float(content)  # infinity is saved as text
                case "int" | "ints" | "floats" | "bool" | "bools" | "string":
                    return content
                case "scalar_type":
                    return _DTYPES[content]
                case "memory_format":
                    return _LAYOUTS[content]
                case "layout":
                    return torch.strided
                case "device":
                    return pixels.device
            raise TypeError(f"an argument {kind} is not supported")

        for target, inputs, outputs in self.steps:
            positional = [value(i["arg"]) for i in inputs if i["kind"] == 1]
            named = {i["name"]: value(i["arg"]) for i in inputs if i["kind"] != 1}
            result = _operator(target)(*positional, **named)
            for output, made in zip(outputs, result if outputs[1:] else [result], strict=False):
                match output:
                    case {"as_tensor": {"name": name}} | {"as_sym_int": {"as_name": name}}:
                        values[name] = made
                    case {"as_tensors": items}:
                        values.update(zip((item["name"] for item in items), made, strict=True))
        results = [value(output) for output in self.outputs]
        return dict(zip(self.keys, results, strict=True)) if self.keys else results


@cache
def _operator(target: str) -> Callable[..., Any]:
    """The function of this name, if all that it does is compute."""
    match target.split("."):
        case ["_operator", name] if target in _ON_SIZES:
            return getattr(operator, name)
        case ["torch", "ops", "aten", name, overload]:
            function = getattr(getattr(torch.ops.aten, name), overload)
            plain = function.is_view or {torch.Tag.core, torch.Tag.pointwise} & {*function.tags}
            if name.removesuffix("_") in _LAYERS.split() or (plain and not name.startswith("_")):
                return function
    raise InputError(
        f"the operator {target} is not one that a .pt2 file may call. If you trust the file, wrap "
        "it in Python: Backbone(torch.export.load(path), ...)."
    )


def _stored(root: zipfile.Path, kind: str) -> dict[str, Tensor]:
    """The tensors of the archive's weights or constants, by name."""
    folder, tensors = root / "data" / kind, {}
    listed = json.loads((folder / f"model_{kind}_config.json").read_bytes())["config"]
    for name, entry in listed.items():
        if entry["use_pickle"]:
            raise InputError(f"{name} in the .pt2 file is a pickle, and loading one can run code")
        form, content = entry["tensor_meta"], bytearray((folder / entry["path_name"]).read_bytes())
        shape, strides = ([size["as_int"] for size in form[key]] for key in ("sizes", "strides"))
        flat = torch.frombuffer(content or bytearray(8), dtype=_DTYPES[form["dtype"]])
        tensors[name] = flat.as_strided(shape, strides, form["storage_offset"]["as_int"])
    return tensors
