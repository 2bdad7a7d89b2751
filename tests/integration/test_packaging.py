import ast
import re
import sys
from importlib.metadata import entry_points, packages_distributions, requires
from pathlib import Path

import nnunet_wtext


def normalize_name(name):
    return re.sub(r"[-_.]", "-", name).lower()


def test_every_imported_library_is_a_declared_dependency():
    modules = set()
    for path in Path(nnunet_wtext.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, "nnunet_wtext", "_nnunet_wtext_hook"}
    declared = {normalize_name(re.match(r"[\w.-]+", line)[0]) for line in requires("nnunet_wtext")}
    distributions = packages_distributions()
    assert {"torch", "batchgeneratorsv2"} <= modules
    for module in modules:
        providers = set(map(normalize_name, distributions[module]))
        assert providers & declared, module


def test_package_is_registered_as_nnunet_plugin():
    assert "nnunet_wtext" in [entry_point.module for entry_point in entry_points(group="nnunetv2.plugins")]
