"""Results recorded from mmcv 2.2.0's CUDA kernels on an H100, in data/mmcv_*.npz.

An archive's "index" lists cases in JSON: a dotted `call` and its `args`, where "@name" is the array
"<case>/name". "out0" is the result, and "grad<i>" the gradient of argument i under "upstream".
A call "recipe.NAME" is that function of recipes.py.
"""

import json
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from operator import attrgetter

import numpy as np
import pytest
import recipes
import torch
from support import (
    TESTS,
    every_backend,
    only_if,
    running_on,
    skip_without,
)

import cvops
from cvops.registry import backends


def load_cases():
    for path in sorted(TESTS.glob("data/mmcv_*.npz")):
        with np.load(path) as archive:
            for number, case in enumerate(json.loads(archive["index"].item())):
                names = [key for key in archive if key.startswith(f"{number}/")]
                arrays = {name.split("/")[1]: archive[name] for name in names}
                case["is_for_lazy"] = path.stem not in ("mmcv_points", "mmcv_sparse", "mmcv_planar")
                yield pytest.param(case, arrays, id=f"{path.stem}-{number}")


# These record a quirk that checkpoints of mmcv depend on, and that cvops' own functions lack.
ONLY_UNDER_THE_HOOK = "sparse_max_pool", "sparse_shared_key", "roi_aware_pool", "contour_expand"
# mmcv ignored these arguments, so the recording is of a call with this value in their place.
IGNORED = {"nms_quadri": (3, None), "nms_rotated": (3, None)}
IGNORED_UNDER_THE_HOOK = {"assign_score_withk": (4, "sum"), "recipe.sparse_submanifold": (6, 1)}


def has_quirk(case):
    return case["call"].removeprefix("recipe.") in ONLY_UNDER_THE_HOOK


def ops_for(is_hooked):
    if not is_hooked:
        return cvops
    pytest.importorskip("mmcv", reason='needs the "mmdet" extra')
    cvops.compat.mmcv.install()
    return import_module("mmcv.ops")


def function_of(call, ops):
    recipe = call.removeprefix("recipe.")
    return attrgetter(call)(ops) if recipe == call else partial(getattr(recipes, recipe), ops)


@every_backend
@pytest.mark.filterwarnings("ignore:.*_bev is deprecated")
@pytest.mark.parametrize(("case", "arrays"), list(load_cases()))
@only_if(lambda case, device, slow: device != "lazy" or (slow and case["is_for_lazy"]))
@pytest.mark.parametrize("is_hooked", [False, True], ids=["own", "hooked"])
@only_if(
    lambda case, is_hooked: is_hooked == has_quirk(case) or case["call"] in IGNORED_UNDER_THE_HOOK
)
def test_matches_mmcv(case, arrays, device, backend, is_hooked):
    on_the_host = backends()["cpu"].kernels.keys() - backends()["cuda"].kernels.keys()
    if backend == "cuda" and case["call"] in {
        *on_the_host,
        "recipe.contour_expand",
        "recipe.points_in_boxes_cpu",
    }:
        backend = "cpu"
    recorded = {name: torch.tensor(array) for name, array in arrays.items()}
    if backend == "triton":  # It has no float64, in which most cases were recorded.
        recorded = {k: x.float() if x.is_floating_point() else x for k, x in recorded.items()}
    skip_without(recorded["out0"].dtype, device)
    args = [recorded[a[1:]].to(device) if str(a).startswith("@") else a for a in case["args"]]
    ignored = IGNORED if is_hooked else IGNORED | IGNORED_UNDER_THE_HOOK
    if (change := ignored.get(case["call"])) and change[0] < len(args):
        args[change[0]] = change[1]
    function = function_of(case["call"], ops_for(is_hooked))
    graded = {f"grad{i}": a.requires_grad_() for i, a in enumerate(args) if f"grad{i}" in recorded}
    is_one_tap = case["call"] == "recipe.sparse_submanifold" and args[4].shape[:-2].numel() == 1
    is_one_mask = case["call"] == "recipe.contour_expand" and len(args[0]) == 1
    has_no_op = is_one_tap or is_one_mask or case["call"] == "recipe.group_all"
    with nullcontext() if has_no_op else running_on(backend):
        result = function(*args)
        results = {
            f"out{i}": x for i, x in enumerate(result if isinstance(result, tuple) else [result])
        }
        if graded:
            upstream = recorded["upstream"].to(device)
            results |= zip(
                graded, torch.autograd.grad(results["out0"], list(graded.values()), upstream)
            )
    tolerance = case.get("tolerance", 2e-5)
    for name, tensor in results.items():
        torch.testing.assert_close(tensor.cpu(), recorded[name], rtol=tolerance, atol=tolerance)
