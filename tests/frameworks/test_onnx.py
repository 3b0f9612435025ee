"""DivGrad in a saved model, run by ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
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
