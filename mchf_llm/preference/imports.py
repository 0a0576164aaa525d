"""Static discovery of the user's own modules that a judge file imports. No code is executed."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

IMPORT_FUNCTIONS = ("import_module", "__import__")


def is_installed(path: Path) -> bool:
    """Return whether `path` is in the standard library, an installed package or mchf-llm."""
    directories = (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
    return any(path.resolve().is_relative_to(Path(directory).resolve()) for directory in directories)


def find_local_imports(path: Path) -> set[Path]:
    """Return the files that `path` imports, transitively and also inside functions.

    The standard library, installed packages and mchf-llm are excluded, so that an upgrade does not block a resume.
    """
    path = path.resolve()
    search_path = [*sys.path, str(path.parent)]
    visited, pending = {path}, [path]
    while pending:
        importer = pending.pop()
        for name, level in _list_imports(importer):
            directories = [str(parent) for parent in importer.parents[level - 1 : level]] if level else search_path
            for file in _find_module_files(name, directories):
                if file not in visited and not is_installed(file):
                    visited.add(file)
                    pending.append(file)
    return visited - {path}


def _list_imports(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each dotted name that may be a module, and the level of its relative import."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # An extension module, or an error that loading the judge reports.
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, 0) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from ((f"{module}.{alias.name}" if module else alias.name, level) for alias in aliases)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(value=str(name)), *_]
            ) if function in IMPORT_FUNCTIONS:
                yield name.lstrip("."), len(name) - len(name.lstrip("."))


def _find_module_files(name: str, directories: Sequence[str]) -> Iterator[Path]:
    """Yield the file of each package along the dotted `name`, and then that of the module."""
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, directories)) is None:
            return
        if spec.origin:
            yield Path(spec.origin).resolve()
        directories = list(spec.submodule_search_locations or ())
