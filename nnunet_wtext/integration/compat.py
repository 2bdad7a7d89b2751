"""Every difference between nnU-Net 2.8 and 2.9, behind one interface.

Under 2.9 each function calls nnU-Net's own loader or writer. The other branches exist for 2.8 alone. torch and
nnU-Net are imported on first use, because the commands that import and check data run without them.
"""

import atexit
import io
import itertools
import json
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json

if TYPE_CHECKING:
    import torch

IS_NNUNET_2_9 = find_spec("nnunetv2.utilities.checkpoints") is not None
CHECKPOINT_EXTENSIONS = (".safetensors", ".pth") if IS_NNUNET_2_9 else (".pth", ".safetensors")
"""The first is written. Both are read."""
PROPERTIES_SUFFIXES = ("_properties.json", ".pkl") if IS_NNUNET_2_9 else (".pkl", "_properties.json")
"""The first is written. nnU-Net 2.8 reads only that one."""
DEFAULT_READERS = {
    **dict.fromkeys(
        (".nii.gz", ".nrrd", ".mha", ".gipl"), "SimpleITKIOWithReorient" if IS_NNUNET_2_9 else "SimpleITKIO"
    ),
    **dict.fromkeys((".png", ".bmp"), "NaturalImage2DIO"),
    **({} if IS_NNUNET_2_9 else {".tiff": "Tiff3DIO"}),
    ".nii": "NibabelIO",
}
"""The reader that nnU-Net's planner chooses, by file ending. For a TIFF ending that is absent, the file decides."""
READERS_OF_2D_AND_3D = ("SimpleITKIO", "SimpleITKIOWithReorient") if IS_NNUNET_2_9 else ("SimpleITKIO",)
PROCESS_POOL_MODULE = (
    "nnunetv2.utilities.pool_utils"
    if IS_NNUNET_2_9
    else "nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor"
)
"""The module that starts the worker processes of fingerprint extraction."""

_SAMPLING_STORE = "fg_sampling"
_UPGRADE_FIX = "upgrade nnU-Net: pip install --upgrade nnunetv2"
_TRUSTED_PREFIXES = ("torch.nn.", "dynamic_network_architectures.", "nnunet_wtext.architectures.")
_NUMPY_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *itertools.product(("numpy.core.multiarray", "numpy._core.multiarray"), ("scalar", "_reconstruct")),
    *itertools.product(("numpy.core.numeric", "numpy._core.numeric"), ("_frombuffer",)),
}
_LOADER_PRIORITIES = itertools.count(0, -1)
"""For `torch.serialization.register_package`, which tries the lowest first and cannot order equal ones."""


# Checkpoints


def save_checkpoint_file(checkpoint: Json, path: Path) -> None:
    """Write `checkpoint` to `path`, whose extension must be `CHECKPOINT_EXTENSIONS[0]`."""
    if IS_NNUNET_2_9:
        from safetensors import SafetensorError

        with files.report_write_errors(path, SafetensorError):
            _import_utility("checkpoints").save_checkpoint_file(checkpoint, str(path))
        return

    import torch

    buffer = io.BytesIO()  # torch's file writer reports a full disk as an internal error
    torch.save(checkpoint, buffer)
    path.write_bytes(buffer.getbuffer())


def load_checkpoint_file(path: Path) -> Json:
    """Read a checkpoint onto the CPU without running code from it.

    A safetensors file that holds only a state dict is returned under the key "network_weights".
    """
    if IS_NNUNET_2_9:
        checkpoints = _import_utility("checkpoints")
        if path.suffix == ".safetensors":
            file_format = checkpoints.read_checkpoint_metadata(str(path)).get("format")
            if file_format != checkpoints.FORMAT_NAME:
                return {"network_weights": checkpoints.load_network_weights(str(path))}
        return checkpoints.load_checkpoint_file(str(path))
    import torch

    if path.suffix == ".safetensors":
        import safetensors.torch

        tensors = safetensors.torch.load(path.read_bytes())
        state = tensors.pop("__nnunet_checkpoint_state__").numpy().tobytes()
        return json.loads(state, object_hook=lambda node: _decode_tagged_value(node, tensors))
    # Stock checkpoints log NumPy scalars, under the module name of NumPy 1 or NumPy 2.
    scalar: Any = np.float64(0).__reduce__()[0]
    dtype_classes = [type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")]
    with torch.serialization.safe_globals([scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *dtype_classes]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _decode_tagged_value(node: Json, tensors: dict[str, "torch.Tensor"]) -> Any:
    """Rebuild one JSON object of an nnU-Net 2.9 checkpoint. NumPy scalars, devices and dtypes become built-in types."""
    match node.get("$type"):
        case None:
            return node
        case "tensor":
            return tensors[node["name"]]
        case "ndarray":
            return node["tensor"].numpy()
        case "tuple":
            return tuple(node["items"])
        case "dict" | "OrderedDict":
            return dict(node["items"])
        case "numpy_list":
            return node["values"]
        case _:
            return node["value"]


def check_architecture_is_trusted(architecture: Any, plans_path: Path) -> None:
    """Raise if building `architecture` would call anything but a network class. nnU-Net 2.9 checks this itself."""
    if IS_NNUNET_2_9:
        return
    imported_names = [architecture["arch_kwargs"][key] for key in architecture["_kw_requires_import"]]
    for name in (architecture["network_class_name"], *filter(None, imported_names)):
        if not str(name).startswith(_TRUSTED_PREFIXES):
            raise DataError(ValidationIssue(plans_path, f"would run '{name}'", "ask its sender for a clean export"))


@contextmanager
def support_pretrained_loader(path: Path) -> Iterator[None]:
    """Let nnU-Net's `load_pretrained_weights` read `path` on any rank.

    nnU-Net 2.8 loads onto the GPU whose index is the global rank, which a second node does not have.
    """
    if IS_NNUNET_2_9:
        yield
        return
    import torch

    if path.suffix == ".safetensors" or not path.is_file():
        raise DataError(ValidationIssue(path, "is not a .pth file, which nnU-Net 2.8 requires here", _UPGRADE_FIX))
    is_active = True
    torch.serialization.register_package(
        next(_LOADER_PRIORITIES), lambda _: None, lambda storage, _: storage if is_active else None
    )
    try:
        yield
    finally:
        is_active = False


# Preprocessed cases


class _RestrictedUnpickler(pickle.Unpickler):
    """Rebuilds only built-in containers and NumPy values."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _NUMPY_GLOBALS:
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return super().find_class(module, name)


def save_properties(properties: Json, path: Path) -> None:
    """Write a case's properties to `path`, whose name must end in `PROPERTIES_SUFFIXES[0]`."""
    if IS_NNUNET_2_9:
        _import_utility("serialization").save_properties(properties, str(path).removesuffix(PROPERTIES_SUFFIXES[0]))
    else:
        path.write_bytes(pickle.dumps(properties))


def load_properties(directory: Path, case_name: str) -> Json:
    """Read a preprocessed case's properties without running code from the file."""
    if IS_NNUNET_2_9:
        return _import_utility("serialization").load_properties(str(directory / case_name))
    if (directory / f"{case_name}_properties.json").is_file():
        raise DataError(
            ValidationIssue(directory, "was preprocessed by nnU-Net 2.9, and 2.8 is installed", _UPGRADE_FIX)
        )
    with (directory / f"{case_name}.pkl").open("rb") as stream:
        return _RestrictedUnpickler(stream).load()


def open_arrays(directory: Path, case_name: str) -> tuple[Any, Any]:
    """Return a preprocessed case's image (C, Z, Y, X) and labels (1, Z, Y, X). Blosc2 decompresses what is indexed."""
    is_npz = (directory / f"{case_name}.npz").is_file()
    if IS_NNUNET_2_9:
        # nnU-Net would advise extracting sampling locations, which unlabeled cases do not have.
        _import_dataloading("foreground_locations")._ANNOUNCED_FOLDERS.add(str(directory))
        dataset_class = _import_dataloading("nnunet_dataset").file_ending_dataset_mapping["npz" if is_npz else "b2nd"]
        image, labels, _ = dataset_class(str(directory), [case_name]).load_case(case_name)
        return image, labels
    # The `load_case` of 2.8 would also unpickle the properties, without restriction.
    if is_npz:
        arrays = np.load(directory / f"{case_name}.npz")
        return arrays["data"], arrays["seg"]
    import blosc2

    blosc2.set_nthreads(1)
    options: Json = {"mode": "r", "dparams": {"nthreads": 1}} | ({} if os.name == "nt" else {"mmap_mode": "r"})
    image, labels = (blosc2.open(str(directory / f"{case_name}{part}.b2nd"), **options) for part in ("", "_seg"))
    return image, labels


# Foreground sampling


class ForegroundLocations(Protocol):
    """The sampled voxels of each case and class, with the method names of nnU-Net 2.9."""

    def eligible_classes(self, identifier: str) -> list[Any]:
        """Return the classes or regions that the case holds."""

    def all_locations(self, identifier: str, class_key: Any) -> np.ndarray:
        """Return the class's (N, 3) voxel indices."""


class _PropertiesLocations:
    """The `class_locations` that nnU-Net 2.8 stores in each case's properties."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._identifier: str | None = None
        self._locations: dict[Any, np.ndarray] = {}

    def _load_locations(self, identifier: str) -> dict[Any, np.ndarray]:
        if identifier != self._identifier:
            self._locations = load_properties(self.directory, identifier)["class_locations"]
            self._identifier = identifier
        return self._locations

    def eligible_classes(self, identifier: str) -> list[Any]:
        return [key for key, locations in self._load_locations(identifier).items() if len(locations)]

    def all_locations(self, identifier: str, class_key: Any) -> np.ndarray:
        return self._load_locations(identifier)[class_key][:, 1:]


def open_foreground_locations(directory: Path) -> ForegroundLocations:
    """Return the sampling locations of a directory of preprocessed, labeled cases."""
    if IS_NNUNET_2_9:
        return _import_dataloading("foreground_locations").get_foreground_locations(str(directory))
    return _PropertiesLocations(directory)


def write_foreground_locations(output_directory: Path, case_stems: Sequence[Path], label_manager: Any) -> None:
    """Write the sampling store that every nnU-Net 2.9 trainer reads, without starting worker processes.

    Args:
        output_directory: The directory of preprocessed cases that the store is for.
        case_stems: Each case's path without its file ending.
        label_manager: nnU-Net's `LabelManager` of the dataset.
    """
    if not IS_NNUNET_2_9:
        files.remove_path(output_directory / _SAMPLING_STORE)  # it would be stale after an upgrade
        return
    extract_case: Callable[..., Any] = import_module(
        "nnunetv2.preprocessing.sampling_locations.extract_sampling_locations"
    ).extract_case
    classes = label_manager.classes_or_regions_for_sampling
    with files.create_temporary_directory(output_directory) as scratch_directory:
        writer_class = _import_dataloading("foreground_locations").ForegroundLocationsWriter
        with writer_class(str(scratch_directory), classes, nthreads=1) as writer:
            for stem in case_stems:
                writer.add(stem.name, *extract_case(f"{stem}_seg.b2nd", str(stem), classes))
        files.remove_path(output_directory / _SAMPLING_STORE)
        (scratch_directory / _SAMPLING_STORE).replace(output_directory / _SAMPLING_STORE)


def sample_bbox_corner(
    loader: Any, locations: ForegroundLocations, case_name: str, shape: np.ndarray, force_foreground: bool
) -> list[int]:
    """Return the low corner of the patch that `loader`, an `nnUNetDataLoader`, draws from a case of `shape`."""
    if IS_NNUNET_2_9:
        loader._data.foreground_locations = locations
        return loader.get_bbox(case_name, shape, force_foreground)[0]
    by_class: dict[Any, Any] = defaultdict(list)
    if force_foreground or loader.has_ignore:
        for key in locations.eligible_classes(case_name):
            by_class[key] = np.pad(locations.all_locations(case_name, key), ((0, 0), (1, 0)))  # the channel index
    return loader.get_bbox(shape, force_foreground, by_class)[0]


# Training


def join_torchrun_process_group(device: "torch.device") -> None:
    """Join the process group that torchrun describes. `nnUNetv2_train` does so itself from 2.9."""
    from torch import distributed

    is_torchrun_worker = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not IS_NNUNET_2_9 and is_torchrun_worker and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)


def set_compile_cache_directory() -> None:
    """Keep the kernels of `torch.compile` between runs, where nnU-Net 2.9 keeps its own."""
    if IS_NNUNET_2_9:
        _import_utility("helpers").set_default_inductor_cache_dir()


def _import_utility(name: str) -> ModuleType:
    return import_module(f"nnunetv2.utilities.{name}")


def _import_dataloading(name: str) -> ModuleType:
    return import_module(f"nnunetv2.training.dataloading.{name}")
