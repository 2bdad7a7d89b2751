"""Let stock nnU-Net find the plugin's classes.

nnU-Net looks for a class by listing the modules of one of its own directories. This path hook lists one
more, virtual, module in those directories. It runs at every interpreter start, so it imports next to nothing.
"""

import os
import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import ModuleType
    from typing import Any

MODULE = "_wtext"
LOOKUP_BY_DIRECTORY = {
    os.sep.join(("", "nnunetv2", "training", "nnUNetTrainer")): "get_trainer_class",  # noqa: PTH118
    os.sep.join(("", "nnunetv2", "imageio")): "get_reader_class",  # noqa: PTH118
}


class Finder:
    """Wraps a directory's default finder, and adds the virtual module."""

    def __init__(self, default_finder: "Any", lookup: str) -> None:
        self.default_finder = default_finder
        self.lookup = lookup

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.default_finder, name)

    def iter_modules(self, prefix: str = "") -> "Iterator[tuple[str, bool]]":
        import pkgutil

        yield prefix + MODULE, False
        yield from pkgutil.iter_importer_modules(self.default_finder, prefix)  # type: ignore[attr-defined]

    def find_spec(self, name: str, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name.rpartition(".")[2] == MODULE:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return self.default_finder.find_spec(name, target)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        from nnunet_wtext.integration import registry

        vars(module)["__getattr__"] = getattr(registry, self.lookup)


def _get_lookup_name(path: object) -> "str | None":
    return next((lookup for end, lookup in LOOKUP_BY_DIRECTORY.items() if str(path).endswith(end)), None)


def _create_finder(path: str) -> Finder:
    if lookup := _get_lookup_name(path):
        for other in sys.path_hooks:
            if other is not _create_finder:
                try:
                    return Finder(other(path), lookup)
                except ImportError:
                    continue
    raise ImportError


def install() -> None:
    """Add the path hook. It is safe to call this twice, and after nnU-Net has been imported."""
    if _create_finder not in sys.path_hooks:
        sys.path_hooks.insert(0, _create_finder)
        for path in [path for path in sys.path_importer_cache if _get_lookup_name(path)]:
            del sys.path_importer_cache[path]
        if _is_launcher(sys.orig_argv):
            from nnunet_wtext.integration.launcher import relay_signals

            relay_signals(sys.orig_argv)


def _is_launcher(command: "list[str]") -> bool:
    torchrun = any(word.endswith(("torchrun", "torch.distributed.run")) for word in command[:3])
    return torchrun or any(word.startswith("-num_gpus") for word in command)
