"""A network as ONNX and as a torch program, and how fast onnxruntime runs it."""

import io
import logging
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnxruntime
import torch
from torch import nn

INPUT = "images"
RUNTIME = f"onnxruntime {onnxruntime.__version__}, one CPU thread, batch 1"

_WARM_UP_RUNS, _TIMED_RUNS = 10, 50
_LONGEST_TIMING_S = 2.0


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about their own internals and about packages that we do not use."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings(action="ignore"):
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def as_program(
    network: nn.Module, shape: Sequence[int], any_batch: bool = True
) -> torch.export.ExportedProgram:
    """The network in evaluation mode, for any batch of (channels, height, width) images, or one."""
    # A batch of one would be taken for a constant.
    example = torch.zeros(2 if any_batch else 1, *shape)
    with _quietly():
        dynamic = ({0: torch.export.Dim("batch")},) if any_batch else None
        return torch.export.export(network.eval(), (example,), dynamic_shapes=dynamic)


def open_program(saved: io.BytesIO) -> nn.Module:
    with _quietly():
        return torch.export.load(saved).module()


def as_onnx(
    program: torch.export.ExportedProgram,
    outputs: Sequence[str] = ("logits",),
    any_batch: bool = True,
) -> bytes:
    with _quietly():
        exported = torch.onnx.export(
            program,
            input_names=[INPUT],
            output_names=list(outputs),
            dynamic_shapes=({0: "batch"},) if any_batch else None,
            verbose=False,
        )
    assert exported is not None
    model = exported.model_proto
    # Each node's stack trace would ship this machine's paths with the model.
    for node in model.graph.node:
        del node.metadata_props[:]
    return model.SerializeToString()


def candidate_latency_ms(network: nn.Module, shape: Sequence[int]) -> float:
    """Through torch's older exporter, which gives the same latency in a thirtieth of the time."""
    model = io.BytesIO()
    with _quietly():
        example = (torch.zeros(1, *shape),)
        torch.onnx.export(network.eval(), example, model, input_names=[INPUT], dynamo=False)  # type: ignore[arg-type]
    return latency_ms(open_session(model.getvalue()), shape)


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def latency_ms(session: onnxruntime.InferenceSession, shape: Sequence[int]) -> float:
    """The median time for one image, after a warm-up."""
    image = np.random.default_rng(0).random((1, *shape), dtype=np.float32)
    inputs = {port.name: image for port in session.get_inputs()}
    seconds: list[float] = []
    while len(seconds) < _WARM_UP_RUNS + _TIMED_RUNS:
        started = time.perf_counter()
        session.run(None, inputs)
        seconds.append(time.perf_counter() - started)
        if len(seconds) >= 6 and sum(seconds) > _LONGEST_TIMING_S:
            break
    return 1000 * statistics.median(seconds[len(seconds) // 6 :])
