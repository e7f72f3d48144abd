"""Functions that find the user's local modules without importing them, and compute digests of their source."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from grpo_ext.runs.directory import compute_json_digest


class _ModuleSource(NamedTuple):
    digest: str
    imports: set[str]


# A file that is edited after its import still runs as it was, until a reload gives the module a new spec.
_LOADED_SOURCES: dict[str, tuple[ModuleSpec, _ModuleSource]] = {}


@cache
def is_local_file(file: str | None) -> bool:
    """Return whether `file` is Python source outside this package, the standard library and the installed packages."""
    if not file or not file.endswith(".py") or Path(file).is_relative_to(Path(__file__).parents[1]):
        return False
    path = Path(file).resolve()
    return not _is_installed(path) and not path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _is_installed(path: Path) -> bool:
    """Return whether `path` is in an environment's packages, or was installed elsewhere by `pip install --target`."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(
        path.relative_to(directory).as_posix() in _read_installed_files(directory) for directory in path.parents
    )


@cache
def _read_installed_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that an installer has recorded in `directory`."""
    records = (record.read_text(encoding="utf-8") for record in directory.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0] for record in records for line in record.splitlines()}


def find_local_specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the local modules that `import name` would run: its packages, and then the module itself."""
    top_level_name, *parts = name.split(".")
    if top_level_name in ("", "grpo_ext", "__main__"):
        return
    with suppress(ImportError, ValueError, KeyError):
        spec = importlib.util.find_spec(top_level_name)
        while spec is not None:
            if is_local_file(spec.origin):
                yield spec
            elif spec.origin is not None:  # unlike a namespace package, a library contains no local module
                return
            if not parts or spec.submodule_search_locations is None:
                return
            child = f"{spec.name}.{parts.pop(0)}"
            loaded = getattr(sys.modules.get(child), "__spec__", None)
            spec = loaded or PathFinder.find_spec(child, list(spec.submodule_search_locations))


def digest_module(namespace: Mapping[str, Any]) -> str:
    """Return a digest of the module whose globals are `namespace`, and of the local modules that it imports."""
    spec = namespace.get("__spec__") or ModuleSpec(namespace["__name__"], None, origin=namespace["__file__"])
    return _digest_specs([spec])


def digest_imports(names: Iterable[str]) -> str:
    """Return a digest of the local modules among `names`, and of those that they import."""
    return _digest_specs([spec for name in names for spec in find_local_specs(name)])


def _digest_specs(pending: list[ModuleSpec]) -> str:
    digests: dict[str | None, str] = {}
    while pending:
        if (spec := pending.pop()).origin not in digests:
            source = _get_source(spec)
            digests[spec.origin] = source.digest
            pending += [imported for name in source.imports for imported in find_local_specs(name)]
    return compute_json_digest(sorted(digests.values()))


def _get_source(spec: ModuleSpec) -> _ModuleSource:
    origin = str(spec.origin)
    if origin not in _LOADED_SOURCES or _LOADED_SOURCES[origin][0] is not spec:
        _LOADED_SOURCES[origin] = spec, _parse_source(spec)
    return _LOADED_SOURCES[origin][1]


def _parse_source(spec: ModuleSpec) -> _ModuleSource:
    """Return the digest and the imports of the module `spec`. Comments and formatting do not affect the digest.

    A file that cannot be parsed cannot run either, so it gets a constant digest.
    """
    try:
        tree = ast.parse(Path(str(spec.origin)).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return _ModuleSource("unreadable", set())
    imports = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                imports |= {f"{module}.{alias.name}" for alias in node.names}
    return _ModuleSource(compute_json_digest(ast.unparse(tree)), imports)
