"""Run Deformable DETR on a photograph with and without cvops, compare, and draw the boxes."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import skimage.data
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps

import cvops.compat.transformers
from cvops.testing import record_kernels

BOXES_WHEN_RANDOM = 10


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint",
        nargs="?",
        help="a folder, or a name such as SenseTime/deformable-detr (default: random weights)",
    )
    parser.add_argument("--image", help="a photograph (default: scikit-image's cup of coffee)")
    parser.add_argument("--size", type=int, default=800, help="of the shorter side, in pixels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threshold", type=float, default=0.5, help="the lowest score to draw")
    parser.add_argument("--repeats", type=int, default=3, help="timed passes each way")
    parser.add_argument("--train", action="store_true", help="also time a training step each way")
    parser.add_argument("--onnx", action="store_true", help="also time onnxruntime each way")
    parser.add_argument("--output", default="detections.png")
    options = parser.parse_args()
    if options.size < 1 or options.repeats < 1:
        parser.error("--size and --repeats must be positive")
    return options


def load_photograph(path: str | None) -> Image.Image:
    if path is None:
        return Image.fromarray(skimage.data.coffee())
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def load_model(checkpoint: str | None) -> Any:
    if checkpoint is not None:
        return transformers.DeformableDetrForObjectDetection.from_pretrained(checkpoint)
    print("No checkpoint given: the weights are random, so the boxes mean nothing.")
    torch.manual_seed(0)
    model = transformers.DeformableDetrForObjectDetection(transformers.DeformableDetrConfig())
    # These start at zero, and then every query would sample alike.
    for name, parameter in model.named_parameters():
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def timed(run: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """The model's outputs, and the median seconds of a run after one to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        outputs = run()
        outputs.logits.cpu()  # waits for the device
        times.append(time.perf_counter() - start)
    return outputs, statistics.median(times[1:])


@torch.inference_mode()
def time_model(model: Any, inputs: Any, repeats: int) -> tuple[Any, float]:
    return timed(lambda: model(**inputs), repeats)


def time_training(model: Any, inputs: Any, repeats: int) -> float:
    """A step of AdamW on a copy of the model, towards one made-up box."""
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    box = torch.tensor([[0.5, 0.5, 0.4, 0.3]], device=model.device)
    labels = [{"boxes": box, "class_labels": box.new_zeros(1, dtype=torch.int64)}]

    def step() -> Any:
        optimizer.zero_grad()
        outputs = model(**inputs, labels=labels)
        outputs.loss.backward()
        optimizer.step()
        return outputs

    return timed(step, repeats)[1]


class Detections(torch.nn.Module):
    """The model with plain tensors as its outputs, for the exporter."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor, pixel_mask: torch.Tensor) -> Any:
        outputs = self.model(pixel_values=pixel_values, pixel_mask=pixel_mask)
        return outputs.logits, outputs.pred_boxes


def time_onnx(model: Any, inputs: Any, repeats: int, with_nodes: bool) -> tuple[Any, float]:
    """Exports the model, and runs it on the CPU with torch's number of threads."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.register_custom_ops_library(cvops.library_path("onnxruntime"))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        with torch.no_grad(), cvops.use_onnx_nodes() if with_nodes else nullcontext():
            torch.onnx.export(Detections(model).eval(), (), path, kwargs={**inputs}, verbose=False)
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        feeds = {name: x.numpy(force=True) for name, x in inputs.items()}
        return timed(
            lambda: SimpleNamespace(logits=torch.from_numpy(session.run(None, feeds)[0])), repeats
        )


def draw(photograph: Image.Image, found: dict[str, torch.Tensor], names: dict[int, str]) -> None:
    canvas = ImageDraw.Draw(photograph)
    for score, label, box in zip(*(found[key].tolist() for key in ("scores", "labels", "boxes"))):
        canvas.rectangle(box, outline="lime", width=2)
        caption = f"{names[label]} {score:.2f}"
        canvas.text((box[0] + 4, box[1] + 3), caption, stroke_width=2, stroke_fill="black")


def main() -> None:
    options = parse_options()
    try:
        photograph = load_photograph(options.image)
        model = load_model(options.checkpoint).to(options.device).eval()
    except OSError as error:
        sys.exit(str(error))
    size = {"shortest_edge": options.size, "longest_edge": options.size * 1333 // 800}
    processor = transformers.DeformableDetrImageProcessor(size=size)
    inputs = processor(images=photograph, return_tensors="pt").to(options.device)
    print("input: {} x {} pixels".format(*inputs["pixel_values"].shape[2:]), "on", options.device)

    expected, plain_time = time_model(model, inputs, options.repeats)
    print(f"transformers: {plain_time * 1e3:.1f} ms")
    plain_step = time_training(model, inputs, options.repeats) if options.train else 0
    cvops.compat.transformers.install()
    with record_kernels() as calls:
        outputs, cvops_time = time_model(model, inputs, options.repeats)
    print(
        f"with cvops:   {cvops_time * 1e3:.1f} ms, {plain_time / cvops_time:.2f}x as fast "
        f"({calls[0].backend} backend)"
    )
    if options.train:
        step = time_training(model, inputs, options.repeats)
        print(f"training step: {plain_step * 1e3:.1f} ms, and with cvops {step * 1e3:.1f} ms")
    for key in "logits", "pred_boxes", "last_hidden_state":
        print(f"largest difference in {key}: {(outputs[key] - expected[key]).abs().max():.1e}")
    if options.onnx:
        for label, with_nodes in ("standard operators", False), ("cvops' nodes", True):
            exported, seconds = time_onnx(model, inputs, options.repeats, with_nodes)
            difference = (exported.logits - expected.logits.cpu()).abs().max()
            print(f"onnxruntime, {label}: {seconds * 1e3:.1f} ms, logits within {difference:.1e}")

    # Random weights give no meaningful scores, so just show the first few boxes.
    limits = (
        {"threshold": options.threshold}
        if options.checkpoint
        else {"threshold": 0, "top_k": BOXES_WHEN_RANDOM}
    )
    sizes = [(photograph.height, photograph.width)]
    found = processor.post_process_object_detection(outputs, target_sizes=sizes, **limits)[0]
    draw(photograph, found, model.config.id2label)
    photograph.save(options.output)
    print(f"drew {len(found['boxes'])} boxes in {options.output}")


if __name__ == "__main__":
    main()
