"""The portable kernels, found in the source, so that a new one cannot be left out of the emulated tests."""

import ast
from pathlib import Path

from mlaserve.kernels import gpu

_FOLDER = Path(gpu.__file__).parent
_NVIDIA_ONLY = "hopper"  # a sub-package


def portable_kernels(folder=_FOLDER, package=gpu.__name__):
    """Each as "module.function": the `jit` functions that the host names, or that no other `jit` function does."""
    functions = set()
    named_on_device = set()
    named_on_host = set()
    for path in folder.rglob("*.py"):
        module = ".".join([package, *path.relative_to(folder).with_suffix("").parts]).removesuffix(".__init__")
        tree = ast.parse(path.read_text())
        imports = _imports(tree)
        for statement in tree.body:
            names = _names_in(statement, module, imports)
            if _is_jit(statement):
                functions.add(f"{module}.{statement.name}")
                named_on_device |= names
            else:
                named_on_host |= names
    kernels = (functions - named_on_device) | (functions & named_on_host)
    return {kernel for kernel in kernels if not kernel.startswith(f"{package}.{_NVIDIA_ONLY}.")}


def _is_jit(statement):
    return isinstance(statement, ast.FunctionDef) and any(".jit" in ast.unparse(d) for d in statement.decorator_list)


def _imports(tree):
    """The full name of each imported one."""
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {alias.asname or alias.name: f"{node.module}.{alias.name}" for node in statements for alias in node.names}


def _names_in(statement, module, imports):
    """The full names of the globals that `statement` reads, and of their attributes."""
    nodes = list(ast.walk(statement))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            head, dot, rest = ast.unparse(node).partition(".")
            if head not in local:
                names.add(imports.get(head, f"{module}.{head}") + dot + rest)
    return names
