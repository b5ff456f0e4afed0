"""What is not listed in pyproject.toml goes missing from the wheel without a word."""

import ast
import fnmatch
import graphlib
import tomllib
from pathlib import Path

import axfuse as af

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
LAYERS = ["graph", "passes", "codegen", "runtime", "axfuse", "tools"]


def files(layer):
    """The layer's own files: links to other layers are not followed."""
    folders = [ROOT / layer]
    while folders:
        for path in folders.pop().iterdir():
            if not path.is_symlink() and path.name != "__pycache__" and not path.name.startswith("."):
                folders += [path] * path.is_dir()
                yield from [path] * path.is_file()


def package_of(folder):
    parts = folder.relative_to(ROOT).parts
    return ".".join(parts if parts[0] == "axfuse" else ("axfuse", *parts))


def test_every_package_is_listed():
    found = {package_of(path.parent) for layer in LAYERS for path in files(layer) if path.suffix == ".py"}
    assert found == set(SETTINGS["packages"])
    assert SETTINGS["package-dir"] == {package_of(ROOT / layer): layer for layer in LAYERS}


def test_every_template_and_data_file_is_listed():
    for path in (path for layer in LAYERS for path in files(layer) if path.suffix != ".py"):
        owner = next(folder for folder in path.parents if (folder / "__init__.py").exists())
        relative, patterns = path.relative_to(owner), SETTINGS["package-data"].get(package_of(owner), [])
        same_depth = [pattern for pattern in patterns if pattern.count("/") == len(relative.parts) - 1]
        assert any(fnmatch.fnmatch(relative.as_posix(), pattern) for pattern in same_depth), path


def module_of(path):
    return package_of(path.parent) + ("" if path.stem == "__init__" else f".{path.stem}")


MODULES = {module_of(path): path for layer in LAYERS for path in files(layer) if path.suffix == ".py"}


def imports(path):
    """What running the file may import: at its top, in a function, or by a name in a string."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            name = ast.unparse(node.args[0]).lstrip("f").strip("'")
            assert name[0].isalpha() and "'" in ast.unparse(node.args[0]), f"{path} imports a name that is not known"
            start, brace, _ = name.partition("{")
            alike = [each for each in MODULES if each.startswith(start) and MODULES[each] != path]
            yield from alike if brace else [name]
        for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
        pending += node.orelse if for_types else ast.iter_child_nodes(node)


def test_folders_import_one_way():
    for rank, layer in enumerate(LAYERS):
        for path in (path for path in files(layer) if path.suffix == ".py" and path.name != "__main__.py"):
            for top, second, *_ in (f"{name}.".split(".") for name in imports(path)):
                if top == "axfuse":
                    assert LAYERS.index(second if second in LAYERS else top) <= rank, f"{path} imports {second}"
                assert top != "pyopencl" or rank >= LAYERS.index("runtime"), f"{path} imports pyopencl"


def test_no_files_import_each_other_in_a_circle():
    def module_with(name):
        return name if name in MODULES or "." not in name else module_with(name.rpartition(".")[0])

    sources = {module: {module_with(name) for name in imports(path)} for module, path in MODULES.items()}
    graphlib.TopologicalSorter(sources).prepare()


def test_the_released_paths_of_scalar_ops_still_work():
    from axfuse.graph.elementwise import apply
    from axfuse.graph.scalar import ScalarOp

    assert (apply, ScalarOp) == (af.apply, af.ScalarOp)
