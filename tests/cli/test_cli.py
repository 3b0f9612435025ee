"""The `retrograde` command, and what a notebook shows."""

import html
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import retrograde as rg
from retrograde.cli import main


def test_a_notebook_shows_a_gradient_as_highlighted_source(module):
    gradient = rg.gradient(module.amplify)
    page = gradient._repr_html_()
    assert "color:" in page
    assert html.unescape(re.sub("<[^>]*>", "", page)).strip() == gradient.source.strip()
    assert rg.gradient(module.wave)._repr_html_() is None


def test_list(source, capsys):
    assert main(["list", str(source)]) == 0
    assert {
        "__global__ wave<...>(y, x, w, scale, n)",
        "__global__ void several(const float* x, float* total, int* sign, float* squares)",
        "variable float gain",
    } <= set(capsys.readouterr().out.split("\n"))


def test_explain(source, capsys):
    command = ["explain", str(source), "wave<float>", "--names", "y,x", "--grid", "4", "--block", "32"]
    assert main([*command, "--with", "n=100", "w=0"]) == 0
    assert "cosf" in capsys.readouterr().out
    for values, message in ([], "add --with n=..."), (["nn=1"], "did you mean 'n'"), (["n"], "NAME=NUMBER"):
        assert main([*command, *(["--with", *values] if values else [])]) == 1
        assert message in capsys.readouterr().err


def test_an_error_shows_its_line_and_has_colour_only_on_a_terminal(tmp_path, capsys, monkeypatch):
    (tmp_path / "bad.cu").write_text("__global__ void k(float* y) { y[0] = SCALE; }")
    command = ["list", str(tmp_path / "bad.cu")]
    assert main([*command, "-DSCALE=2"]) == 0
    assert main(command) == 1
    first, line, caret, *_ = capsys.readouterr().err.split("\n")
    assert first.startswith(f"error: {tmp_path}/bad.cu:1:38: ")
    assert line[caret.index("^") :].startswith("SCALE")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    main(command)
    assert "\x1b[1;31merror:" in capsys.readouterr().err


def test_doctor_and_cache(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RETROGRADE_CACHE", str(tmp_path))
    assert main(["doctor"]) == 0
    assert "ok       CPU" in capsys.readouterr().out
    monkeypatch.setenv("CXX", "no-such-compiler")
    main(["doctor"])
    assert "missing  CPU      running on the CPU needs a C++ compiler" in capsys.readouterr().out
    assert main(["cache"]) == 0
    assert " 0 entries" not in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["list", "missing.cu"], 1), ([], 2), (["x"], 2)])
def test_exit_codes(arguments, status):
    done = subprocess.run([sys.executable, "-m", "retrograde", *arguments], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"retrograde {project['version']}\n"
