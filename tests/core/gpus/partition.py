"""The calls whose kernels use cooperative launches or clusters, for test_other_gpus.py.

    partition.py eager|graph RESULTS [SMS]

saves their results. With SMS, they run on a green context that has so many multiprocessors.
"""

import ctypes
import sys

import torch

import cvops
from cvops.testing import record_kernels


def calls(device):
    generator = torch.Generator().manual_seed(0)

    def integers(high, *shape):
        return torch.randint(high, shape, generator=generator).to(device)

    def points(*shape):
        return torch.rand(*shape, generator=generator).to(device)

    def with_gradient(function, values):
        result = function(values.requires_grad_())
        return result.detach(), *torch.autograd.grad(result, values, result.detach())

    def convolve(features, groups):
        layer = cvops.SubMConv3d(8, 8, 3, groups=groups, bias=False).to(device)
        layer.weight.data = (torch.arange(layer.weight.numel()) % 3.0).view_as(layer.weight)
        return layer.to(device)(cvops.SparseConvTensor(features, sites, (16, 16, 16), 1)).features

    # Small integers add up exactly, in whatever order.
    values, index = integers(8, 60_000, 4).float(), integers(5000, 60_000)
    for reduce in "sum", "mean", "max":
        yield with_gradient(lambda x, how=reduce: cvops.scatter_reduce(x, index, how, 5000), values)
    ends = torch.tensor([0, 7, 50_000, 60_000], device=device)
    yield cvops.segment_reduce(values.detach(), ends)
    # Clouds this far apart fill a few cells of the Hilbert sort, which then sorts them again.
    far_apart = points(40_000, 3) + 1000 * integers(2, 40_000, 1)
    yield cvops.knn(4, far_apart[None], far_apart[None, :500])
    for shape in (2, 4000, 3), (2, 16_384, 3), (1, 50_000, 3), (1, 150_000, 3), (2, 8192, 16):
        yield cvops.furthest_point_sample(points(*shape), 100)
    yield cvops.ragged_furthest_point_sample(
        points(60_000, 3), ends, torch.tensor([0, 5, 100, 150], device=device)
    )
    # Many of these sites have several rows.
    sites = integers(16, 3000, 4) * torch.tensor([0, 1, 1, 1], device=device)
    for groups in 1, 8:
        yield with_gradient(lambda x, n=groups: convolve(x, n), integers(2, 3000, 8).float())
    yield cvops.SparseConvTensor(values.detach()[:3000], sites, (16, 16, 16), 1).dense()


def green_stream(sms):
    """Returns a stream whose kernels get only so many multiprocessors, within this process."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    # These are larger than a CUdevResource. The flags ask for a resource of multiprocessors, split
    # without regard to clusters, and for a context and a stream of the only kinds that exist.
    whole, part = ctypes.create_string_buffer(1024), ctypes.create_string_buffer(1024)
    description, context, stream = (ctypes.c_void_p() for _ in range(3))
    torch.zeros(1, device="cuda")
    call("cuDeviceGetDevResource", 0, whole, 1)
    call("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, None, 1, sms)
    call("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    call("cuGreenCtxCreate", ctypes.byref(context), description, 0, 1)
    call("cuGreenCtxStreamCreate", ctypes.byref(stream), context, 1, 0)
    return torch.cuda.ExternalStream(stream.value)


def eager():
    """Returns the results, and how many of the sort's cooperative launches were accepted."""
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    profile.acc_events = True
    with profile, record_kernels() as kernels:
        results = list(calls("cuda"))
        torch.cuda.synchronize()
    assert {kernel.backend for kernel in kernels} == {"cuda"}
    return results, sum("cooperative_sort" in event.name for event in profile.events())


def graph(stream):
    """Returns the results of calls that are captured in a graph and replayed."""

    def run():
        sums = [cvops.scatter_reduce(values, index, how, 5000) for how in ("sum", "max")]
        return [*sums, cvops.furthest_point_sample(cloud, 100)]

    torch.manual_seed(0)
    with torch.cuda.stream(stream), cvops.use_backend("cuda"):
        values, index = torch.randint(8, (60_000, 4)).float(), torch.randint(5000, (60_000,))
        values, index, cloud = values.cuda(), index.cuda(), torch.rand(2, 16_384, 3).cuda()
        run()
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph(), stream=stream):
            results = run()
        captured.replay()
        stream.synchronize()
    return results


if __name__ == "__main__":
    mode, path, *sms = sys.argv[1:]
    stream = green_stream(int(sms[0])) if sms else torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    torch.save(eager() if mode == "eager" else graph(stream), path)
