"""The rules of docs/architecture.md that hold for every module."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import grpo_ext

PACKAGE_DIRECTORY = Path(grpo_ext.__file__).parent
# Each layer may import only itself and those before it.
LAYERS = """
    conf logs signatures validation sandbox patches hardware processes signals trainers.maths config runs
    envs rewards runs.trackers models distributed data evals kernels rollout report training checkpoint inference
    serving trainers launch evaluation check train evaluate compare chat export
""".split()  # noqa: SIM905
TRAINER_LAYERS = ("trainers", "launch")


def parse_modules():
    """Yield the name, relative to the package, and the syntax tree of each module but the root `__init__`."""
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True)):
        name = ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts)
        if name != "__init__":
            yield name, ast.parse(path.read_bytes())


def find_layer(module_name):
    return max((layer for layer in LAYERS if f"{module_name}.".startswith(f"{layer}.")), key=len)


def list_imports(tree):
    """Return the dotted name of everything that `tree` imports, at any depth."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def list_imported_layers(tree):
    names = [name.removeprefix("grpo_ext.") for name in list_imports(tree) if name.startswith("grpo_ext.")]
    return {find_layer(name) for name in names if name != "__version__"}


@pytest.mark.parametrize(
    "source",
    ["import grpo_ext.launch.job", "from grpo_ext import launch", "def f():\n from grpo_ext.launch import job"],
)
def test_every_form_of_import_is_detected(source):
    assert list_imported_layers(ast.parse(source)) == {"launch"}


def test_each_layer_imports_only_lower_layers():
    modules = dict(parse_modules())
    assert set(map(find_layer, modules)) == set(LAYERS)
    violations = [
        (name, layer)
        for name, tree in modules.items()
        for layer in list_imported_layers(tree)
        if LAYERS.index(layer) > LAYERS.index(find_layer(name))
    ]
    assert not violations


def test_no_component_takes_or_stores_a_trainer():
    """The import order rules out a trainer's type, so this looks for an untyped one."""
    violations = [
        (name, node.lineno)
        for name, tree in parse_modules()
        if find_layer(name) not in TRAINER_LAYERS
        for node in ast.walk(tree)
        if (isinstance(node, ast.arg) and node.arg.endswith("trainer"))
        or (isinstance(node, ast.Attribute) and ast.unparse(node) in ("self.trainer", "self._trainer"))
    ]
    assert not violations


def test_only_the_patches_module_patches_libraries():
    importers = [name for name, tree in parse_modules() if any("unittest" in name for name in list_imports(tree))]
    assert importers == ["patches"]


def test_test_modules_do_not_import_each_other():
    for path in Path(__file__).parent.rglob("*.py"):
        imported_parts = [part for name in list_imports(ast.parse(path.read_bytes())) for part in name.split(".")]
        assert not [part for part in imported_parts if part.startswith("test_")], path


def test_the_report_does_not_import_torch():
    program = "import sys, grpo_ext.report.outputs, grpo_ext.report.card; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
