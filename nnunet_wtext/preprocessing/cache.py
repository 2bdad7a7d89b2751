"""A directory of preprocessed cases that is updated incrementally and is safe to share between processes."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.hash_cache import get_file_stats
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.preprocessed import hash_preprocessed_case, list_case_names
from nnunet_wtext.errors import DataError, ValidationIssue, WriteError, WtextError, raise_if_fatal
from nnunet_wtext.integration import compat
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.nnunet_inputs import open_preprocessor_inputs
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.locks import acquire_lock
from nnunet_wtext.utils.runtime import map_scans

logger = logging.getLogger(__name__)

CACHE_FORMAT_VERSION = 1
STATE_DIRECTORY = "state"
"""Holds the stamps, the index and the lock. nnU-Net allows no other files beside the cases, but ignores directories."""
_ARRAY_SUFFIXES = (".b2nd", "_seg.b2nd")
_CONFIGURATION_KEYS = (
    "preprocessor_name",
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
)


def _compute_recipe_hash(plan: Plan, reader_name: str) -> str:
    """Hash every setting that affects the preprocessed voxels of a case."""
    recipe = [reader_name, plan.transpose_forward, plan.intensity_statistics]
    recipe += [plan.configuration_manager.configuration[key] for key in _CONFIGURATION_KEYS]
    text = json.dumps([CACHE_FORMAT_VERSION, recipe, plan.description["labels"]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class PreprocessingCache:
    """Cases in nnU-Net's preprocessed format.

    A case is valid once its stamp file exists, which is written last. The stamp records the hash of the preprocessing
    settings, the source files, the output file sizes and the digest of the preprocessed voxels. The index file lists
    the cases of the last complete update.
    """

    def __init__(self, directory: Path, plan: Plan) -> None:
        self.directory = directory
        self.plan = plan
        self.state_directory = directory / STATE_DIRECTORY
        self.index_path = self.state_directory / "index"
        self.recipe_hash = _compute_recipe_hash(plan, plan.reader)

    def update_cases(self, cases: Sequence[Case]) -> dict[str, str]:
        """Preprocess the new and changed `cases`, and return the digest of each by name. Other cases stay on disk."""
        names = [case.name for case in cases]
        is_index_current = self.index_path.is_file() and files.read_json(self.index_path) == names
        if not is_index_current or not all(self._is_current(case) for case in cases):
            with ExitStack() as stack:
                try:
                    self.state_directory.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(acquire_lock(self.state_directory / "lock"))
                except OSError as error:
                    message = f"is not up to date, and cannot be written ({error.strerror})"
                    fix = "run `wtext prepare` with write permission"
                    raise DataError(ValidationIssue(self.directory, message, fix)) from error
                self._update_locked(cases)
        return {name: self._read_stamp(name)["digest"] for name in names}

    def sync_cases(self, cases: Sequence[Case]) -> None:
        """Update `cases` and remove all others, since nnU-Net treats every case in the directory as labeled."""
        cached_names = set(self.list_cached_names())
        digests = self.update_cases(cases)
        self.remove_cases(cached_names - set(digests))

    def replace_cases(self, cases: Sequence[Case]) -> None:
        """Preprocess `cases` again, among others that nnU-Net may have preprocessed, and resample the foreground."""
        self.state_directory.mkdir(exist_ok=True)
        with acquire_lock(self.state_directory / "lock"):
            self._preprocess_cases([case for case in cases if not self._is_current(case)])
            stems = [self.directory / name for name in self.list_cached_names()]
            compat.write_foreground_locations(self.directory, stems, self.plan.labels)

    def list_cached_names(self) -> list[str]:
        """List the names of the cases on disk, whether or not they are up to date."""
        return list_case_names(self.directory)

    def remove_cases(self, names: Iterable[str]) -> None:
        """Delete the stamps and the preprocessed files of the cases in `names`."""
        for name in names:
            self._get_stamp_path(name).unlink(missing_ok=True)
            for suffix in (*compat.PROPERTIES_SUFFIXES, *reversed(_ARRAY_SUFFIXES)):
                (self.directory / f"{name}{suffix}").unlink(missing_ok=True)

    def read_digests(self) -> dict[str, str]:
        """Return the digest of each indexed case by name, without access to the raw files.

        Raises:
            DataError: The cache is missing, is incomplete or was made for other plans.
        """
        plan = self.plan
        if self.index_path.is_file():
            # Format 1 used one of these readers. Its cases are valid if the orientation is that of `plan.reader`.
            orientation_code = plan.reader_geometry.orientation_code
            legacy_hashes = [
                _compute_recipe_hash(plan, reader_name)
                for reader_name in (plan.planned_reader, f"OrientedReader{orientation_code}")
                if ReaderGeometry(reader_name).orientation_code == orientation_code
            ]
            stamps = {name: self._read_stamp(name, legacy_hashes) for name in files.read_json(self.index_path)}
            if all(stamps.values()):
                return {name: stamp["digest"] for name, stamp in stamps.items()}
        message = "is missing, incomplete or made for other plans, and the raw scans are not available"
        command = f"wtext prepare {Dataset(plan.dataset_name).number} {plan.name} -tr {plan.trainer}"
        raise DataError(ValidationIssue(self.directory, message, f"where the raw scans are, run: {command}"))

    def _update_locked(self, cases: Sequence[Case]) -> None:
        files.remove_temporary_files(self.state_directory)
        names = [case.name for case in cases]
        stale_cases = [case for case in cases if not self._is_current(case)]
        if stale_cases:
            self.index_path.unlink(missing_ok=True)
            logger.info("Preprocessing %d of %d scans into %s", len(stale_cases), len(cases), self.directory)
            self._preprocess_cases(stale_cases)
        self._remove_renamed_cases(names)
        if any(case.mask for case in cases):
            stems = [self.directory / name for name in names]
            compat.write_foreground_locations(self.directory, stems, self.plan.labels)
        files.write_json(self.index_path, names)

    def _preprocess_cases(self, cases: Sequence[Case]) -> None:
        raise_if_fatal(issue for issues in map_scans(self._preprocess_case, cases, "Preprocessing") for issue in issues)

    def _remove_renamed_cases(self, current_names: Sequence[str]) -> None:
        """Remove each other case whose source files have the same content as those of a current case."""
        current_hashes = {tuple(self._read_stamp(name)["hashes"]) for name in current_names}
        for name in set(self.list_cached_names()) - set(current_names):
            source_hashes = tuple(self._read_stamp(name).get("hashes", ()))
            if source_hashes in current_hashes:
                self.remove_cases([name])

    def _get_output_paths(self, name: str) -> list[Path]:
        """Return the paths of the image, the segmentation and the properties, in whichever format those exist."""
        array_paths = [self.directory / f"{name}{suffix}" for suffix in _ARRAY_SUFFIXES]
        candidates = [self.directory / f"{name}{suffix}" for suffix in compat.PROPERTIES_SUFFIXES]
        properties_path = next((path for path in candidates if path.is_file()), candidates[0])
        return [*array_paths, properties_path]

    def _get_stamp_path(self, name: str) -> Path:
        return self.state_directory / f"{name}.json"

    def _read_stamp(self, name: str, legacy_hashes: Sequence[str] = ()) -> Json:
        """Return the stamp of a case, or {} if its output files are incomplete or were made with other settings."""
        try:
            stamp = files.read_json(self._get_stamp_path(name))
            sizes = [path.stat().st_size for path in self._get_output_paths(name)]
        except (DataError, FileNotFoundError):
            return {}
        if stamp["recipe"] in (self.recipe_hash, *legacy_hashes) and stamp["sizes"] == sizes:
            return stamp
        return {}

    def _is_current(self, case: Case) -> bool:
        stamp = self._read_stamp(case.name)
        if not stamp or not all(path.is_file() for path in case.files):
            return False
        if stamp["sources"] != get_file_stats(case):
            # A copied dataset has new modification times but the same content.
            if stamp["hashes"] != [files.compute_sha256(path) for path in case.files]:
                return False
            with suppress(WtextError):  # the cache may be read-only
                files.write_json(self._get_stamp_path(case.name), {**stamp, "sources": get_file_stats(case)})
        return True

    def _preprocess_case(self, case: Case) -> Sequence[ValidationIssue]:
        """Write the output files of `case`, then its stamp. Return the errors, if any."""
        stamp_path = self._get_stamp_path(case.name)
        stamp_path.unlink(missing_ok=True)
        try:
            with (
                open_preprocessor_inputs(case, self.plan) as inputs,
                files.create_temporary_directory(self.state_directory) as temporary_directory,
            ):
                source_stats = get_file_stats(case)
                source_hashes = [files.compute_sha256(path) for path in case.files if path.is_file()]
                configuration_manager = self.plan.configuration_manager
                preprocessor = configuration_manager.preprocessor_class(verbose=False)
                preprocessor.run_case_save(
                    f"{temporary_directory}/case", *inputs, configuration_manager, self.plan.description
                )
                # No file is ever absent, since a fold that started earlier may be reading the case.
                suffixes = sorted(path.name.removeprefix("case") for path in temporary_directory.iterdir())
                for suffix in suffixes:
                    (temporary_directory / f"case{suffix}").replace(self.directory / f"{case.name}{suffix}")
                for suffix in set(compat.PROPERTIES_SUFFIXES) - set(suffixes):
                    (self.directory / f"{case.name}{suffix}").unlink(missing_ok=True)
        except WriteError:
            raise
        except DataError as error:
            return error.findings
        except (OSError, RuntimeError, ValueError) as error:
            message = f"could not be preprocessed ({error!r})"
            return [ValidationIssue(case.images[0], message, "check the scan and the free disk space")]
        stamp = {
            "sources": source_stats,
            "hashes": source_hashes,
            "recipe": self.recipe_hash,
            "sizes": [path.stat().st_size for path in self._get_output_paths(case.name)],
            "digest": hash_preprocessed_case(self.directory, case.name),
        }
        files.write_json(stamp_path, stamp)
        return []
