"""Tests that the wheel contains every file that the training command needs outside a checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_training_runs_from_the_wheel_outside_the_checkout(model_path, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "outputs", "multirun")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignore)
    build_script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_script], cwd=source, check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)

    def list_source_files(directory):
        return {path.relative_to(directory) for path in directory.rglob("*") if path.suffix in (".py", ".yaml")}

    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"grpo_ext"}
    for directory in ("conf", "evals"):
        assert list_source_files(site / "grpo_ext" / directory) == list_source_files(ROOT / directory)
    (site / "grpo_ext" / "conf" / "model" / "tiny.yaml").write_text(f"name: {model_path()}")  # only in this copy
    job = "-m grpo_ext.train experiment=quickstart model=tiny steps=1 data.eval_size=2 output_dir=run"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "stderr": subprocess.STDOUT}
    output = subprocess.check_output([sys.executable, *job.split()], text=True, **options)
    assert "warning" not in output.lower()  # from any library
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()
