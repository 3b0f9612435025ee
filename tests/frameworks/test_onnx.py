"""DivGrad in a saved model, run by ONNX's reference evaluator and by ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

import retrograde as rg


@pytest.mark.parametrize("outputs", [["dA", "dB"], ["", "dB"], ["dA", ""], ["dA"]])
def test_div_grad(tmp_path, outputs):
    def declared(names):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names if name]

    nodes = [
        helper.make_node("DivGrad", ["dY", "A", "B"], outputs, domain="com.microsoft"),
        helper.make_node("Clip", ["A", "", "top"], ["clipped"]),  # an input that is left out must still be absent
    ]
    graph = helper.make_graph(nodes, "graph", declared(["dY", "A", "B", "top"]), declared([*outputs, "clipped"]))
    domains = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=domains), tmp_path / "model.onnx")

    feeds = {"dY": np.ones((2, 3), "f"), "A": np.float32([[1], [3]]), "B": np.float32([1, 2, 4]), "top": np.float32(2)}
    results = ReferenceEvaluator(str(tmp_path / "model.onnx"), new_ops=[rg.onnx.DivGrad]).run(None, feeds)
    expected = {"dA": [[1.75], [1.75]], "dB": [-4, -1, -0.25], "clipped": [[1], [2]]}
    assert [result.tolist() for result in results] == [expected[name] for name in (*outputs, "clipped") if name]


def session(outputs, dtype=np.float32, device="cpu", options=None):
    """DivGrad between two of the runtime's own operators, so that it works in the session's inner buffers."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def declared(names):
        return [helper.make_tensor_value_info(name, element, None) for name in names]

    given = [name for name in outputs if name]
    nodes = [
        helper.make_node("Identity", ["seed"], ["dY"]),
        helper.make_node("DivGrad", ["dY", "A", "B"], outputs, domain="com.microsoft"),
        *(helper.make_node("Neg", [name], [f"minus_{name}"]) for name in given),
    ]
    graph = helper.make_graph(nodes, "graph", declared(["seed", "A", "B"]), declared(f"minus_{name}" for name in given))
    domains = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4
    rg.onnx.register(options)
    model = helper.make_model(graph, opset_imports=domains, ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[provider])


def agrees_with_torch(running, outputs, dtype, a_shape, b_shape):
    random = np.random.default_rng(0)
    shapes = {"seed": np.broadcast_shapes(a_shape, b_shape), "A": a_shape, "B": b_shape}
    feeds = {name: np.asarray(random.uniform(1, 2, shape), dtype) for name, shape in shapes.items()}
    seed, a, b = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in feeds.values())
    expected = dict(zip(("dA", "dB"), torch.autograd.grad(a / b, (a, b), seed), strict=True))
    for name, result in zip(filter(None, outputs), running.run(None, feeds), strict=True):
        assert (result.dtype, result.shape) == (dtype, expected[name].shape)
        np.testing.assert_allclose(-result, expected[name], rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_each_type_in_a_session(device, dtype):
    agrees_with_torch(session(["dA", "dB"], dtype, device), ["dA", "dB"], dtype, (5, 1), (7,))


@pytest.mark.parametrize("outputs", [["", "dB"], ["dA", ""], ["dA"]])
def test_an_output_left_out_in_a_session(device, outputs):
    agrees_with_torch(session(outputs, device=device), outputs, np.float32, (5, 1), (7,))


def test_one_session_takes_every_broadcast(device):
    running = session(["dA", "dB"], device=device)
    for shapes in [((), ()), ((3, 4), ()), ((2, 1, 4), (3, 1)), ((0, 3), (3,)), ((1,), (0,))]:
        agrees_with_torch(running, ["dA", "dB"], np.float32, *shapes)


def test_a_bad_shape_is_an_error_from_run(device):
    running = session(["dA", "dB"], device=device)
    for shapes, cause in [((3, 3, 2), "the shapes do not broadcast"), ((2, 3, 3), r"'dy' must have the shape \(3,\)")]:
        feeds = {name: np.ones(shape, np.float32) for name, shape in zip(("seed", "A", "B"), shapes, strict=True)}
        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match=cause):
            running.run(None, feeds)
    agrees_with_torch(running, ["dA", "dB"], np.float32, (5, 1), (7,))


def test_options_may_be_registered_twice_and_sessions_run_in_threads():
    options = onnxruntime.SessionOptions()
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    sessions = [session(["dA", "dB"], options=options) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda one: agrees_with_torch(one, ["dA", "dB"], np.float32, (5, 1), (7,)), sessions * 8))


def test_register_takes_only_options():
    with pytest.raises(rg.ArgumentError, match=r"takes an onnxruntime\.SessionOptions, got dict"):
        rg.onnx.register({})
