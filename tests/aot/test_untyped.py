"""A header takes no adjoint for a `void*` unless it is named, and says so."""

import pytest

from retrograde.cli import main


@pytest.mark.parametrize(
    ("value", "options", "said"),
    [
        ("*(const float*)x", [], "'x' is read as floats, but has no adjoint"),
        ("__int_as_float(*(const short*)x << 16)", [], "'x' has no adjoint: if it points to floats"),
        ("*(const float*)x", ["--wrt", "y, s"], ""),
    ],
)
def test_an_input_that_is_left_out(value, options, said, tmp_path, capsys):
    source = tmp_path / "k.cu"
    source.write_text(f"__global__ void k(float* y, const void* x, float s) {{ *y = s * {value}; }}")
    assert main(["emit", str(source), "k", "-o", str(tmp_path / "k.cuh"), *options]) == 0
    warning = capsys.readouterr().err
    assert said in warning and bool(said) == bool(warning)
