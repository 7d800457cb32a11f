"""`cvops run --device`: a program that hard-codes CUDA runs on another device."""

import copy
import io
import pickle
import sys
import textwrap
import time
import zipfile
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from support import ROOT, slow
from torch import nn
from torch.utils.checkpoint import checkpoint

import cvops
from cvops import compat
from cvops.compat import device
from cvops.testing import record_kernels

CPU = torch.device("cpu")
SPELLINGS = ["cuda", "cuda:0", "cuda:3", torch.device("cuda"), torch.device("cuda", 1), 0]


@pytest.fixture
def on_cpu():
    device.install("cpu")
    yield
    device.uninstall()


redirected = pytest.mark.usefixtures("on_cpu")


# ---- Making and moving tensors


@redirected
@pytest.mark.parametrize("gpu", SPELLINGS, ids=repr)
def test_each_spelling_of_a_gpu(gpu):
    ones = torch.ones(2)
    results = [
        ones.cuda(gpu),
        ones.cuda(device=gpu, non_blocking=True),
        ones.to(gpu),
        ones.to(device=gpu),
        ones.double().to(gpu, torch.float32),
        torch.ones(2, device=gpu),
        torch.ones_like(ones, device=gpu),
        torch.tensor([1.0, 1.0], device=gpu),
        torch.as_tensor(np.ones(2, np.float32), device=gpu),
        ones.new_ones(2, device=gpu),
        nn.LayerNorm(2, device=gpu).weight,
        nn.LayerNorm(2).cuda(gpu).weight,
        nn.LayerNorm(2).to(gpu).weight,
    ]
    for result in results:
        torch.testing.assert_close(result, ones)


@redirected
def test_the_device_of_a_tensor_is_accepted_as_a_gpu():
    there = torch.ones(1).cuda()
    assert torch.ones(1).cuda(there.device).device == CPU
    assert torch.ones(1).cuda(there.get_device()).device == CPU
    assert nn.Linear(1, 1).to(there.get_device()).weight.device == CPU


@redirected
def test_a_histogram_of_integers_as_on_cuda():
    labels = torch.tensor([-1, 0, 2, 2, 19, 20]).cuda()
    counts = labels[1:5].bincount()
    torch.testing.assert_close(torch.histc(labels, bins=20, min=0, max=19), counts)
    torch.testing.assert_close(labels.int().histc(20, 0, 19), counts.int())
    torch.testing.assert_close(torch.histc(labels.float(), 20, 0, 19), counts.float())


@redirected
def test_other_devices_and_arguments_are_left_alone():
    assert torch.ones(1, device="meta").is_meta and torch.ones(1).to("meta").is_meta
    assert torch.ones(1).to(torch.float64).dtype is torch.float64
    assert torch.ones(1).to(torch.ones(1).long()).dtype is torch.int64
    maps = torch.ones(1, 2, 3, 4).cuda(memory_format=torch.channels_last)
    assert maps.is_contiguous(memory_format=torch.channels_last)
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    with pytest.raises(RuntimeError, match="device string: gpu"):
        torch.ones(1).to("gpu")


def test_every_function_that_takes_a_device_is_redirected():
    from cvops.compat.device._tensors import FACTORIES

    names = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and "device" in [x.name for x in schema.arguments]
    }
    assert {x for x in names if x in vars(torch) and x[0].islower()} <= set(FACTORIES)


@redirected
@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x[:1].to("cuda"),
        lambda x: x.type(torch.cuda.FloatTensor),
        lambda x: x.pin_memory(),
        lambda x: torch.as_tensor(x, device="cuda"),
        lambda x: torch.as_tensor(x.numpy(), device="cuda"),
        lambda x: torch.cuda.FloatTensor(x.numpy()),
    ],
)
def test_a_move_to_the_gpu_is_a_copy(move):
    data = torch.zeros(2)
    move(data).add_(1)
    assert not data.any()


@redirected
def test_a_move_to_the_host_is_a_copy():
    weights = nn.LayerNorm(2).cuda().bias
    snapshots = weights.cpu(), weights.detach().to("cpu")
    weights.data += 1
    assert not torch.cat(snapshots).any()


@redirected
def test_a_tensor_on_the_gpu_is_not_copied_again():
    model = nn.BatchNorm1d(2).cuda()
    for there in torch.zeros(2).cuda()[1:], torch.zeros(2, device=0), model.running_mean:
        assert there.cuda() is there and there.to(there.device) is there
    leaf = torch.zeros_like(there, requires_grad=True).cuda()
    leaf.sum().backward()
    assert leaf.grad.tolist() == [1, 1]


@redirected
def test_moves_of_unusual_tensors():
    assert torch.eye(2).to_sparse().cuda().is_sparse
    assert torch.vmap(lambda x: x.cuda() + 1)(torch.zeros(2)).tolist() == [1, 1]
    assert nn.LazyLinear(3).cuda()(torch.ones(2)).shape == (3,)
    out = torch.from_numpy(np.zeros(2, np.float32))
    assert torch.ones(2, out=out, device="cuda") is out


@redirected
def test_a_tensor_subclass_finds_the_functions_that_it_handles():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return handled.get(func) or super().__torch_function__(func, types, args, kwargs)

    handled = {torch.zeros_like: "zeros", torch.Tensor.to: "moved"}
    tagged = torch.ones(1).as_subclass(Tagged)
    assert (torch.zeros_like(tagged), tagged.to("cuda")) == ("zeros", "moved")


@redirected
def test_threads_and_the_backward_pass_are_redirected():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad * torch.full([1], 2.0, device="cuda"))

    x = torch.ones(1, requires_grad=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: Doubled.apply(x * torch.ones(1, device="cuda")).backward()).result()
    assert x.grad.item() == 2


@redirected
def test_cuda_as_the_default_device():
    with torch.device("cuda"):
        assert torch.ones(1).device == CPU
    try:
        torch.set_default_device("cuda")
        torch.set_default_tensor_type("torch.cuda.DoubleTensor")
        assert torch.ones(1).type() == "torch.DoubleTensor"
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


@redirected
def test_legacy_tensor_types():
    assert torch.cuda.FloatTensor(2, 3).shape == (2, 3)
    numbers = torch.cuda.LongTensor([4, 5], device="cuda:0")
    assert numbers.tolist() == [4, 5] and torch.cuda.LongTensor(numbers).tolist() == [4, 5]
    assert isinstance(numbers, torch.cuda.LongTensor)
    assert not isinstance(numbers, torch.cuda.IntTensor)
    assert numbers.type("torch.cuda.HalfTensor").dtype is torch.float16
    assert numbers.type(torch.FloatTensor).dtype is numbers.type(torch.float32).dtype
    assert nn.Linear(1, 1).type(torch.cuda.DoubleTensor).weight.dtype is torch.float64


@redirected
@pytest.mark.filterwarnings("error")
def test_pinned_memory():
    assert torch.ones(2, pin_memory=True).pin_memory().tolist() == [1, 1]
    loader = torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True)
    assert [batch.tolist() for batch in loader] == [[1, 2]]


def shifted(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float64) + torch.arange(2, device=x.device) + x.new_ones(2).cpu()


@redirected
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_and_pickle_accept_the_wrapped_functions():
    assert torch.jit.script(shifted)(torch.zeros(2)).tolist() == [1, 2]
    assert pickle.loads(pickle.dumps(torch.zeros)) == torch.zeros == copy.deepcopy(torch.zeros)


# ---- Checkpoints and random numbers


def stored_from_a_gpu(value):
    """The bytes of `torch.save`, with the tag that a storage on a GPU gets."""
    plain, result = io.BytesIO(), io.BytesIO()
    torch.save(value, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:7"))
    assert b"cuda:7" in result.getvalue()
    return io.BytesIO(result.getvalue())


@redirected
@pytest.mark.parametrize(
    "location",
    [None, "cuda", torch.device("cuda", 0), {"cuda:7": "cuda:1"}, lambda x, _: x.cuda(0), "cpu"],
    ids=["none", "name", "device", "table", "function", "cpu"],
)
def test_a_checkpoint_from_a_gpu(location):
    loaded = torch.load(stored_from_a_gpu(torch.arange(3)), location, weights_only=True)
    torch.testing.assert_close(loaded, torch.arange(3))


@redirected
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_loading_torchscript_onto_a_gpu():
    stored = io.BytesIO(torch.jit.trace(nn.LayerNorm(2), torch.ones(2)).save_to_buffer())
    assert torch.jit.load(stored, map_location="cuda").weight.device == CPU


@redirected
def test_generators():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    expected = torch.randn(4, generator=torch.Generator().manual_seed(3))
    assert torch.equal(torch.randn(4, generator=generator, device="cuda"), expected)


@redirected
def test_seeds_and_states_repeat_what_is_drawn_on_the_gpu():
    def drawn_after(function, argument):
        function(argument)
        return torch.rand(4, device="cuda").tolist()

    state, from_a_gpu = torch.cuda.get_rng_state(), torch.arange(16, dtype=torch.uint8)
    first = torch.rand(4, device="cuda").tolist()
    assert drawn_after(torch.cuda.set_rng_state, state) == first
    for pair in (torch.cuda.manual_seed_all, 5), (torch.cuda.set_rng_state_all, [from_a_gpu]):
        assert drawn_after(*pair) == drawn_after(*pair) != first


# ---- torch.cuda


@redirected
def test_the_program_finds_a_gpu(monkeypatch):
    from torch.cuda import is_available

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert is_available() and torch.cuda.device_count() == 1
    assert torch.cuda.get_device_name(0) == "cpu"
    assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1] > 2**28
    torch.cuda.set_device("cuda:1")
    with torch.cuda.device(2):
        assert torch.cuda.current_device() == 2
    assert torch.cuda.current_device() == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert torch.cuda.device_count() == 2


@redirected
def test_what_the_program_assigns_to_torch_cuda_stays():
    with mock.patch.multiple(torch.cuda, is_available=bool, Event=dict):
        assert (torch.cuda.is_available(), torch.cuda.Event()) == (False, {})


@redirected
def test_streams_and_events():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("work"):
        torch.ones(1).cuda().record_stream(torch.cuda.current_stream())
        time.sleep(0.02)
    torch.cuda.current_stream().wait_stream(stream)
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    end.record(stream)
    torch.cuda.synchronize()
    assert end.query() and 1 < start.elapsed_time(end) < 10_000


@redirected
def test_memory_statistics():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats("cuda:0")
    assert torch.cuda.max_memory_allocated(device=0) == torch.cuda.memory.memory_reserved() == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0


def test_cvops_chooses_its_backend_as_before():
    def choices():
        with record_kernels() as calls:
            cvops.bias_act(torch.ones(2, 3))
        return [call.backend for call in calls], cvops.explain(
            cvops.bias_act, torch.ones(3)
        ).reasons

    before, is_there = choices(), torch.cuda.is_available()
    device.install("cpu")
    try:
        assert choices() == before
        for reader in "cvops.backends.cuda", "torch.optim":
            namespace = {"__name__": reader, "torch": torch}
            assert eval("torch.cuda.is_available()", namespace) == is_there
    finally:
        device.uninstall()


# ---- Mixed precision


@redirected
@pytest.mark.filterwarnings("ignore:.*is deprecated", "error:.*[Dd]isabling")
@pytest.mark.parametrize(
    "autocast",
    [
        lambda **options: torch.cuda.amp.autocast(**options),
        lambda **options: torch.autocast("cuda", torch.bfloat16, **options),
        lambda **options: torch.amp.autocast(device_type="cuda:0", **options),
    ],
)
def test_autocast_mixes_dtypes_and_does_not_overflow(autocast):
    weight = torch.full((1, 1), 20.0).half().cuda().requires_grad_()
    with autocast():
        result = checkpoint(lambda x: (x @ weight).exp(), torch.ones(1, 1), use_reentrant=False)
        with autocast(enabled=False), pytest.raises(RuntimeError, match="dtype"):
            torch.ones(1, 1) @ weight
    assert torch.equal(result, torch.full((1, 1), 20.0).exp())
    result.log().backward()
    assert weight.grad.item() == 1


@redirected
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(3),
        lambda: nn.GroupNorm(1, 2),
        lambda: nn.BatchNorm1d(2),
        lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
    ],
)
def test_a_half_precision_norm_under_autocast(make):
    wide, narrow, x = make(), make().half().cuda(), torch.randn(4, 2, 3)
    with torch.autocast("cuda"):
        result = narrow(x)
    assert torch.equal(result, wide(x))
    assert torch.autograd.grad(result.sum(), narrow.bias)[0].sum() == 24
    torch.testing.assert_close(narrow.state_dict(), wide.half().state_dict(), rtol=0, atol=0)
    for tool in torch.jit.script, partial(torch.compile, backend="eager", fullgraph=True):
        torch.testing.assert_close(tool(wide.float())(x), result)


@redirected
def test_a_tensor_on_the_host_is_not_copied_to_it():
    for buffer in torch.zeros(2, device="cpu"), torch.zeros(2).cuda().cpu():
        assert buffer.cpu() is buffer.to("cpu") is buffer
        assert buffer.cuda().add_(1).sum() == 2 and not buffer.any()


@redirected
def test_the_generator_states_of_a_machine_without_a_gpu():
    before = torch.get_rng_state()
    torch.cuda.set_rng_state_all([])
    assert torch.equal(torch.get_rng_state(), before)


@redirected
def test_the_cpus_own_autocast_is_left_alone():
    with torch.autocast("cpu"):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.bfloat16


@redirected
@pytest.mark.filterwarnings("ignore:.*is deprecated", "error:.*[Dd]isabling")
@pytest.mark.parametrize("make", [lambda: torch.cuda.amp.GradScaler(), torch.amp.GradScaler])
def test_grad_scaler_steps_and_skips(make):
    weight, scaler = nn.Parameter(torch.ones(1).cuda()), make()
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for factor in 1, torch.inf:
        optimizer.zero_grad()
        scaler.scale(weight * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == 0.75 and scaler.state_dict()["scale"] == 2**15


# ---- Several GPUs


@redirected
def test_data_parallel():
    layer, x = nn.Linear(2, 2), torch.randn(4, 2)
    model = nn.DataParallel(layer, device_ids=[0, 1]).cuda()
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert torch.equal(model(x), layer(x))
    assert torch.equal(nn.parallel.data_parallel(layer, x, range(2)), layer(x))
    batch = namedtuple("Batch", "sizes names")({"a": [1]}, ("b",))
    assert nn.DataParallel(nn.Identity())(batch) == batch


@redirected
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_one_rank_with_nccl(tmp_path):
    dist, gpu = torch.distributed, torch.device("cuda", 0)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=gpu)
    try:
        dist.barrier(device_ids=[0])
        plain, x = nn.BatchNorm1d(3, momentum=None), torch.randn(4, 3, device=gpu)
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(3, momentum=None).cuda(), [0])
        torch.testing.assert_close(model(x), plain(x))
        torch.testing.assert_close(model.module.state_dict(), plain.state_dict())
    finally:
        dist.destroy_process_group()


TWO_RANKS = """
    import copy, pathlib, torch, torch.distributed as dist
    from torch import nn

    def train(rank):
        torch.cuda.set_device(rank)
        store = dist.FileStore(str(pathlib.Path("store").resolve()), 2)
        gpu = torch.device("cuda", rank)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=gpu)
        dist.barrier(device_ids=[rank])
        group = dist.new_group(backend="nccl")
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).cuda()
        images = torch.randn(5, 2, 3, 4, device=gpu)
        shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole), group)
        model = nn.parallel.DistributedDataParallel(shared, [rank], output_device=rank)
        part = slice(2) if rank else slice(2, 5)
        expected, actual = whole(images), model(images[part])
        torch.testing.assert_close(actual, expected[part])
        (expected.exp().sum() / 2).backward()
        actual.exp().sum().backward()
        torch.testing.assert_close(shared.state_dict(), whole.state_dict())
        for ours, theirs in zip(shared.parameters(), whole.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)
        dist.destroy_process_group()
        print("rank", rank, "agrees")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, nprocs=2)
"""


@slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_with_nccl_compute_what_one_process_does(run_python, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TWO_RANKS))
    output = run_python(["-m", "cvops", "run", "--device", "cpu", "train.py"]).stdout
    assert output.count("agrees") == 2


# ---- Turning it on and off


@pytest.mark.parametrize("undo", [device.uninstall, compat.uninstall])
def test_it_can_be_undone(undo):
    def state():
        owners = torch.Tensor, nn.Module, nn.DataParallel, torch.autocast, torch.UntypedStorage
        functions = torch.zeros, torch.Generator, torch.cuda.is_available, torch.cuda.FloatTensor
        return [*map(id, functions), type(torch.cuda), *(dict(vars(x)) for x in owners)]

    before = state()
    device.install("cpu")
    device.install("cpu")
    assert state() != before
    undo()
    assert state() == before


@pytest.mark.parametrize("first", ["torch", pytest.param("cvops", marks=slow)])
def test_it_reaches_a_child_process(first, run_python):
    child = f"import {first}, torch; print(torch.ones(1).cuda().device)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    result = run_python(["-m", "cvops", "run", "--device", "cpu", sys.executable, "-c", parent])
    assert result.stdout.split() == ["cpu"]


def test_the_other_hooks_do_not_turn_it_on():
    original = torch.Tensor.cuda
    compat.install()
    try:
        assert torch.Tensor.cuda is original
    finally:
        compat.uninstall()


@pytest.mark.parametrize("name", ["", "CPU", "cuda:1", "0"])
def test_a_malformed_device(name):
    with pytest.raises(ValueError, match="a type without an index"):
        device.install(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpu", "knows no such device"), ("nn", "knows no such device"), ("xpu", "finds no xpu")],
)
def test_an_absent_device(name, message, monkeypatch):
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 0)
    try:
        with pytest.raises(RuntimeError, match=f"--device {name}: .*{message}"):
            device.install(name)
    finally:
        device.uninstall()


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="needs a torch that can add a device from Python",
)
def test_a_device_that_is_not_the_cpu(run_python):
    program = """
        import contextlib, torch, torch_toy
        from cvops.compat import device

        device.install("toy")
        model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
        with torch.device("cuda"):
            by_default = torch.empty(2)
        tensors = [torch.ones(2).cuda(), torch.ones(2).to(0), torch.cuda.FloatTensor([1, 1])]
        tensors += [torch.empty(2, device="cuda:1"), model(torch.ones(2)), by_default]
        assert {each.device.type for each in tensors} == {"toy"}
        assert torch.ones(2).device.type == tensors[0].cpu().device.type == "cpu"
        with torch.autocast("cuda"):
            assert torch.is_autocast_enabled("toy")
            assert torch.get_autocast_dtype("toy") is torch.float16

        # A device with streams of its own keeps its indices, and answers for itself.
        calls = []
        torch.toy.Stream, torch.toy.set_device = contextlib.nullcontext, calls.append
        device.install("toy")
        torch.cuda.set_device("cuda:1")
        torch.cuda.set_device(0)
        assert calls == [torch.device("toy", 1), 0]
        stream = torch.cuda.Stream("cuda:1")
        assert isinstance(stream, torch.cuda.Stream) and stream.enter_result == calls[0]
    """
    run_python(program, path=ROOT / "examples" / "vendor_backend")


@slow
def test_torch_compile(run_python):
    program = """
        import cvops, torch

        def function(x):
            ones = torch.ones(2, device="cuda") + torch.tensor([1.0, 1.0], device=x.device)
            return x.cuda() + x.to("cuda") + ones + x.new_zeros(2)

        model = torch.nn.Linear(2, 2).cuda()
        x = torch.ones(2)
        assert torch.compile(function, backend="aot_eager")(x).tolist() == [4, 4]
        plain = lambda x: model(x).to(torch.float64) + torch.arange(2, device=x.device)
        compiled = torch.compile(plain, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), plain(x))

        def timed(x):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            with torch.autocast("cuda"):
                return x @ x

        assert torch.compile(timed, backend="aot_eager")(x).item() == 2
    """
    run_python(
        ["-m", "cvops", "run", "--device", "cpu", sys.executable, "-c", textwrap.dedent(program)]
    )
