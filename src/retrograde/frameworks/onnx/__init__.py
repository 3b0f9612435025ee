"""`com.microsoft::DivGrad`, for ONNX Runtime and for the reference evaluator."""
