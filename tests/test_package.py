import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    # pip builds a wheel and installs that; the dependencies come from this environment.
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-compile",
    ]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)

    job = f"""
import coverfit.cli
data = {str(ROOT / "examples/data/engel.csv")!r}
coverfit.cli.app(["fit", data, "--target=foodexp", "--learner=linear", "-o", "model"], standalone_mode=False)
coverfit.cli.app(["report", "model", data, "-o", "report.html"], standalone_mode=False)
print(coverfit.__file__)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", job], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True
    )
    assert "213 of 235" in output and str(site) in output
    assert "At least 90%" in (tmp_path / "report.html").read_text()
    assert (site / "coverfit" / "py.typed").exists() and (site / "bin" / "coverfit").exists()


def test_the_manual_asks_for_the_onnx_runtime_that_the_package_does():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = [need.removeprefix("onnxruntime>=") for need in needs if need.startswith("onnxruntime")]
    manual = (ROOT / "docs/serving.md").read_text("utf-8")
    assert re.findall(r"ONNX Runtime ([\d.]+) or later", manual) == floors != []
