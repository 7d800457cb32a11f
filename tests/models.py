"""Each op as a model to export, and the ops that run without Python."""

import torch
from support import RECORDS, only_if

from cvops.registry import operators

# These serve training, or a host's own post-processing. Every other op has a plan.
WITHOUT_A_PLAN = {
    *("sigmoid_focal_loss", "softmax_focal_loss", "connected_components", "flood_labels"),
    *("psa_mask", "tin_shift", "active_rotated_filter"),
}
PLANNED = [op for op in RECORDS if op not in WITHOUT_A_PLAN]
has_a_plan = only_if(lambda record: record.op in PLANNED)


class Model(torch.nn.Module):
    """A function of the tensors among its arguments, some of whose first axes may vary."""

    def __init__(self, function, args, axes):
        super().__init__()
        self.call = lambda tensors: function(*(tensors.get(i, x) for i, x in enumerate(args)))
        self.places = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]
        self.inputs, self.axes = tuple(args[i] for i in self.places), [axes[i] for i in self.places]

    def forward(self, tensors):  # not *tensors, whose guards torch 2.9 cannot evaluate
        return self.call(dict(zip(self.places, tensors)))

    def longer(self):
        pairs = zip(self.inputs, self.axes)
        return tuple(torch.cat([x, x, x[:1]]) if axis else x for x, axis in pairs)

    def with_items(self, count):
        pairs = zip(self.longer(), self.axes)
        return tuple(x[:count] if axis == "items" else x for x, axis in pairs)

    def dynamic_shapes(self):
        sizes = {axis: torch.export.Dim(axis) for axis in self.axes if axis}
        return (tuple({0: sizes[axis]} if axis else None for axis in self.axes),)


def with_offsets_that_fit(function):
    """Lets a ragged batch have any number of points."""

    def fitted(points, offsets, *rest):
        end = offsets.new_full((1,), points.shape[0])
        return function(points, torch.cat([offsets[:-1].minimum(end), end]), *rest)

    return fitted


def model_of(record, sample, device="cpu", dtype=torch.float32):
    names = operators()[record.op].argument_names
    lengths = {
        x: arg.shape[:1] for x, arg in zip(names, sample.args) if isinstance(arg, torch.Tensor)
    }
    batched = record.batched or [x for x in lengths if lengths[x] == lengths[names[0]]]
    axes = ["items" if name in batched else None for name in names]
    if "sources" in names:
        axes[1] = "sources"
    if "rois" in names:
        axes = ["images" if i == 0 or x.startswith("map") else axes[i] for i, x in enumerate(names)]
    if "cell_indices" in names:
        axes[:2] = "pixels", "scores"
    function = record.function
    if record.op.startswith("ragged_"):
        function, axes = with_offsets_that_fit(function), ["items", *[None] * len(names)]
    return Model(function, record.arguments(sample, device, dtype), axes)
