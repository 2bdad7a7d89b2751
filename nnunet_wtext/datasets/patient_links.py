"""Find and store the evidence of patients that an import would lose: DICOM headers and directories."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from nnunet_wtext.datasets.patient_directories import guess_patient_directories
from nnunet_wtext.datasets.patient_names import MIN_PATIENTS_PER_COHORT
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.formats import PICTURE_ENDINGS, TIFF_ENDINGS, split_file_ending
from nnunet_wtext.utils import files

LINKS_FILE = "wtext_patients.json"
FORMAT = 1


class Source(StrEnum):
    """A kind of evidence. A patient takes its ID from the first kind that it has."""

    TABLE = "table"
    HEADER = "header"
    DIRECTORY = "directory"
    NAME = "name"
    STUDY = "study"
    VOXELS = "voxels"
    PLACEHOLDER = "placeholder"
    """A DICOM patient ID or study UID that different patients share. It joins no cases."""


class Link(NamedTuple):
    """An edge of the patient graph. All cases with the same `source` and `value` are of one patient."""

    case: str
    source: Source
    value: str


def read_links(directory: Path) -> list[Link]:
    """Return the links that an import stored in the dataset `directory`, if there are any."""
    path = directory / LINKS_FILE
    if not path.is_file():
        return []
    content = files.read_json(path)
    files.check_format_version(path, content["format"], FORMAT)
    return [Link(case, Source(source), value) for case, source, value in content["links"]]


def write_links(directory: Path, links: Sequence[Link]) -> None:
    """Store `links` in the dataset `directory`, unless there are none."""
    if links:
        files.write_json(directory / LINKS_FILE, {"format": FORMAT, "links": sorted(links)})


def find_header_links(image_paths: Mapping[str, Path]) -> list[Link]:
    """Return the codes of the patient and the study for each DICOM series in `image_paths`, by case name.

    The patient's name stands in for an ID that is empty, or that several people share. A name's code can be reversed,
    so its link has the first case of that patient as its value.
    """
    headers = {case: path.patient_evidence for case, path in image_paths.items() if isinstance(path, DicomSeries)}
    shared_ids = _find_shared_codes(
        (header.patient_id, header.birth_date or header.name) for header in headers.values()
    )
    shared_names = _find_shared_codes((header.name, header.birth_date) for header in headers.values())
    first_case_by_name: dict[str, str] = {}
    links = []
    for case, header in headers.items():
        if header.patient_id in shared_ids:
            links.append(Link(case, Source.PLACEHOLDER, header.patient_id))
        if header.patient_id and header.patient_id not in shared_ids:
            links.append(Link(case, Source.HEADER, header.patient_id))
        elif header.name and header.name not in shared_names:
            links.append(Link(case, Source.HEADER, first_case_by_name.setdefault(header.name, case)))
        links.append(Link(case, Source.STUDY, header.study))
    return [link for link in links if link.value]


def _find_shared_codes(pairs: Iterable[tuple[str, str]]) -> set[str]:
    """Return the codes that occur with several people among the (code, person) `pairs`."""
    person_counts = Counter(code for code, person in set(pairs) if person)
    return {code for code, count in person_counts.items() if count >= MIN_PATIENTS_PER_COHORT}


def find_directory_links(image_paths: Mapping[str, Path], stored_links: Iterable[Link] = ()) -> list[Link]:
    """Return a link for each case in `image_paths` that lies in a patient's directory.

    The directories of `stored_links` are known to be patients' directories.
    """
    paths_by_root: dict[Path, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for case, path in image_paths.items():
        root, parts = _split_search_root(case, path)
        paths_by_root[root][case] = parts
    known_patients = {link.value for link in stored_links if link.source == Source.DIRECTORY}
    picture_endings = (*PICTURE_ENDINGS, *TIFF_ENDINGS)
    picture_cases = {case for case, path in image_paths.items() if split_file_ending(path)[1] in picture_endings}
    pairs = guess_patient_directories(list(paths_by_root.values()), known_patients, picture_cases)
    return [Link(case, Source.DIRECTORY, directory) for case, directory in pairs]


def _split_search_root(case: str, path: Path) -> tuple[Path, tuple[str, ...]]:
    """Return the directory in which `case` was found, and the components of `path` below it, which form its name."""
    stem = split_file_ending(path)[0]
    for root in path.parents:
        parts = (*path.parent.relative_to(root).parts, stem)
        directory_prefix = "".join(f"{part}_" for part in parts[:-1])
        remainder = case.removeprefix(directory_prefix)
        if case.startswith(directory_prefix) and (stem.startswith(remainder) or remainder.startswith(f"{stem}_")):
            return root, parts
    return path.parent, (stem,)
