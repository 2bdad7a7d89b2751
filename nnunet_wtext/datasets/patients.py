"""The patient graph. A patient is a connected component of the cases, which every source of evidence can only join."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.groups import GROUPS_FILE, GroupsRow, match_rows, normalize_name, read_groups
from nnunet_wtext.datasets.patient_links import Link, Source, find_directory_links, find_header_links
from nnunet_wtext.datasets.patient_names import MIN_PATIENTS_PER_COHORT, NUM_FOLDS, guess_patients
from nnunet_wtext.errors import ValidationIssue, format_name_list, raise_if_fatal

SEPARATE_PATIENTS_FIX = (
    f"if they are different patients, list all their cases in {GROUPS_FILE} with the columns case,patient,verified "
    "and `yes` under `verified`"
)
_SOURCE_DESCRIPTIONS = {
    Source.HEADER: "DICOM patient ID",
    Source.DIRECTORY: "directory",
    Source.NAME: "name",
    Source.STUDY: "DICOM study",
    Source.VOXELS: "identical voxels",
}
_UNKNOWN_PATIENT_IDS = {"unknown", "anonymous", "na", "n/a", "#n/a", "nan", "none", "null", "-", "?"}
"""A row with such a patient counts as missing."""
_Key = tuple[Source, str]
"""The source and the value of a link."""


class PatientMap:
    """Maps each case name to its patient ID.

    Args:
        cases: All case names.
        tables: Groups tables.
        content_hashes: Hashes by case name. Two cases with the same hash belong to one patient.
        links: The evidence from DICOM headers and directories. See `find_patients` and `read_links`.
    """

    def __init__(
        self,
        cases: Iterable[str],
        tables: Sequence[Path] = (),
        content_hashes: Mapping[str, str] | None = None,
        links: Iterable[Link] = (),
    ) -> None:
        self.cases = list(dict.fromkeys(cases))
        self.tables = tables
        self.content_hashes = content_hashes or {}
        known_cases = set(self.cases)
        self.links = [link for link in dict.fromkeys(links) if link.case in known_cases]
        self._rows_by_case: dict[str, list[GroupsRow]] = {}
        self._unmatched_tables = []
        for table in tables:
            matched_rows = match_rows(read_groups([table]), self.cases)
            if not matched_rows:
                self._unmatched_tables.append(table)
            for case, row in matched_rows.items():
                if normalize_name(row.patient) not in _UNKNOWN_PATIENT_IDS:
                    self._rows_by_case.setdefault(case, []).append(row)

        self._uncertain_keys: set[_Key] = set()
        self._all_groups = self._collect_groups()
        self._ignored_keys = self._find_ignored_keys()
        self._groups = {key: cases for key, cases in self._all_groups.items() if key not in self._ignored_keys}
        self._patient_ids = self._label_components()

    def _collect_groups(self) -> dict[_Key, list[str]]:
        """Return the cases that share each value of each source."""
        table_links = [
            Link(case, Source.TABLE, normalize_name(row.patient))
            for case, rows in self._rows_by_case.items()
            for row in rows
        ]
        table_ids = {link.value for link in table_links}
        links = [*table_links, *self.links]
        # Earlier releases stored the DICOM pseudonyms as rows of the table.
        links += [
            link._replace(source=Source.TABLE)
            for link in self.links
            if link.source in (Source.HEADER, Source.STUDY) and link.value in table_ids
        ]
        guesses = guess_patients(list(dict.fromkeys(map(normalize_name, self.cases))))
        for case in self.cases:
            guess = guesses[normalize_name(case)]
            links.append(Link(case, Source.NAME, guess.patient_id))
            if not guess.is_certain:
                self._uncertain_keys.add((Source.NAME, guess.patient_id))
            if case not in self._rows_by_case and guess.patient_id in table_ids:
                links.append(Link(case, Source.TABLE, guess.patient_id))
            if self.content_hashes.get(case):
                links.append(Link(case, Source.VOXELS, self.content_hashes[case]))

        groups: dict[_Key, list[str]] = defaultdict(list)
        for case, source, value in dict.fromkeys(links):
            groups[source, value].append(case)
        self._uncertain_keys |= {key for key in groups if key[0] == Source.DIRECTORY}
        return dict(groups)

    def _find_ignored_keys(self) -> set[_Key]:
        """Return the values that are no evidence: placeholders, cohorts, and those whose cases are all verified."""
        verified_cases = {case for case, rows in self._rows_by_case.items() if any(row.is_verified for row in rows)}
        ignored_keys = self._find_cohort_keys(Source.NAME) | self._find_cohort_keys(Source.DIRECTORY)
        for key, cases in self._all_groups.items():
            source, _ = key
            is_verified = source not in (Source.TABLE, Source.VOXELS) and verified_cases.issuperset(cases)
            if source == Source.PLACEHOLDER or is_verified:
                ignored_keys.add(key)
        return ignored_keys

    def _find_cohort_keys(self, source: Source) -> set[_Key]:
        """Return the ambiguous values of `source` that the tables show to be cohorts, such as sites.

        The tables must list all cases of such a value, and give these values two or more patients each on average,
        which a few misspelt rows cannot cause.
        """
        patient_counts = {
            key: len(self._get_table_ids(cases))
            for key, cases in self._all_groups.items()
            if key[0] == source and key in self._uncertain_keys
            if len(cases) > 1 and all(case in self._rows_by_case for case in cases)
        }
        contradicted_keys = {key for key, count in patient_counts.items() if count > 1}
        extra_patient_count = sum(patient_counts.values()) - len(patient_counts)
        is_systematic = extra_patient_count >= max(MIN_PATIENTS_PER_COHORT, len(patient_counts))
        return contradicted_keys if is_systematic else set()

    def _get_table_ids(self, cases: Iterable[str]) -> set[str]:
        return {normalize_name(self._rows_by_case[case][0].patient) for case in cases if case in self._rows_by_case}

    def _label_components(self) -> dict[str, str]:
        """Join the cases of each group, and name each component after its first value in the order of `Source`."""
        from scipy.cluster.hierarchy import DisjointSet  # slow to import, and prediction does not need it

        components = DisjointSet(self.cases)
        for cases in self._groups.values():
            for case in cases[1:]:
                components.merge(cases[0], case)
        patient_id_by_root: dict[str, str] = {}
        used_ids = set()
        for source, value in sorted(self._groups, key=lambda key: (list(Source).index(key[0]), key[1])):
            root = components[self._groups[source, value][0]]
            if root not in patient_id_by_root:
                patient_id_by_root[root] = f"{value} ({source})" if value in used_ids else value
                used_ids.add(value)
        return {case: patient_id_by_root[components[case]] for case in self.cases}

    def with_table(self, table: Path) -> "PatientMap":
        """Return these patients, joined further by `table`. Raise a `DataError` if it matches no case."""
        PatientMap(self.cases, [table]).check_tables_match()
        return PatientMap(self.cases, [*self.tables, table], self.content_hashes, self.links)

    def get_patient_id(self, case: str) -> str:
        """Return the patient ID of `case`."""
        return self._patient_ids[case]

    def count_patients(self, cases: Iterable[str]) -> int:
        """Return the number of distinct patients of `cases`."""
        return len(set(map(self.get_patient_id, cases)))

    def select_related_cases(self, cases: Iterable[str], other_cases: Iterable[str]) -> list[str]:
        """Return those of `cases` whose patient also has a scan in `other_cases`."""
        patient_ids = set(map(self.get_patient_id, other_cases))
        return [case for case in cases if self.get_patient_id(case) in patient_ids]

    def format_summary(self, labeled_cases: Sequence[str]) -> str:
        """Return one line with the number of patients and the evidence that joined their cases."""
        clauses = []
        if self.tables:
            clauses.append(f"{len(self._rows_by_case)} case(s) by {self.tables[-1].name}")
        for source, description in _SOURCE_DESCRIPTIONS.items():
            groups = (cases for key, cases in self._groups.items() if key[0] == source and len(cases) > 1)
            if example := next(groups, None):
                clauses.append(f"by {description}, such as {example[0]} and {example[1]}")
        if not clauses:
            clauses.append("no two cases look like one patient's")
        if shared_cases := {link.case for link in self.links if link.source == Source.PLACEHOLDER}:
            clauses.append(f"the DICOM ID that {len(shared_cases)} cases share is taken for a placeholder")
        patient_count = self.count_patients(self.cases)
        return f"{patient_count} patient(s), {self.count_patients(labeled_cases)} with labels: {'; '.join(clauses)}"

    def check_tables_match(self) -> None:
        """Raise a `DataError` if a groups table has no row for any case."""
        raise_if_fatal(self._report_unmatched_tables())

    def find_issues(self, labeled_cases: Sequence[str], directory: Path) -> list[ValidationIssue]:
        """Report missing and contradicted table rows, and, against `directory`, doubtful joins of `labeled_cases`."""
        return [
            *(self._report_unmatched_tables() or self._report_missing_rows()),
            *self._report_contradicted_rows(),
            *self._report_ambiguous_groups(labeled_cases, directory),
        ]

    def _report_unmatched_tables(self) -> list[ValidationIssue]:
        problem = f"has no row for any of the {len(self.cases)} case(s): {format_name_list(self.cases, 3)}"
        fix = "write these names in its column `case`"
        return [ValidationIssue(table, problem, fix) for table in self._unmatched_tables]

    def _report_missing_rows(self) -> list[ValidationIssue]:
        identified_cases = {link.case for link in self.links if link.source == Source.HEADER} | set(self._rows_by_case)
        missing = [case for case in self.cases if case not in identified_cases]
        if not (self.tables and missing):
            return []
        problem = f"has no row for {len(missing)} case(s): {format_name_list(missing, 3)}"
        fix = "add their rows; until then only their names, directories and voxels join them to a patient"
        return [ValidationIssue(self.tables[-1], problem, fix, fatal=False)]

    def _report_contradicted_rows(self) -> list[ValidationIssue]:
        for (source, _), cases in self._groups.items():
            if source not in (Source.TABLE, Source.VOXELS) and len(self._get_table_ids(cases)) > 1:
                problem = (
                    f"gives {format_name_list(cases, 3)} different patients, "
                    f"but they count as one by their {_SOURCE_DESCRIPTIONS[source]}"
                )
                return [ValidationIssue(self.tables[-1], problem, SEPARATE_PATIENTS_FIX, fatal=False)]
        return []

    def _report_ambiguous_groups(self, labeled_cases: Sequence[str], directory: Path) -> list[ValidationIssue]:
        """Report an ambiguous name or directory that joins labeled cases, if too few remain for the folds."""
        value_counts = Counter(source for source, _ in self._all_groups)
        labeled_patient_count = self.count_patients(labeled_cases)
        patient_count = self.count_patients(self.cases)
        labeled_names = set(labeled_cases)
        certain_groups = [set(cases) for key, cases in self._groups.items() if key not in self._uncertain_keys]
        for key, cases in self._groups.items():
            source, _ = key
            source_patient_count = min(value_counts[source], patient_count)  # sources may join each other's groups
            if key not in self._uncertain_keys or max(source_patient_count, labeled_patient_count) >= NUM_FOLDS:
                continue
            labeled_members = labeled_names.intersection(cases)
            if len(labeled_members) > 1 and not any(labeled_members <= group for group in certain_groups):
                problem = (
                    f"the {_SOURCE_DESCRIPTIONS[source]} does not say whether {format_name_list(cases, 3)} are of one "
                    f"patient; if so, the {len(labeled_cases)} labelled cases are of only {labeled_patient_count}"
                )
                fix = (
                    f"write a {GROUPS_FILE} in the task's or the raw dataset's directory, with the columns "
                    "case,patient,verified, a row for each case, and `yes` under `verified`"
                )
                return [ValidationIssue(directory, problem, fix, fatal=labeled_patient_count == 1)]
        return []


def find_patients(
    cases: Sequence[Case],
    tables: Sequence[Path] = (),
    content_hashes: Mapping[str, str] | None = None,
    stored_links: Sequence[Link] = (),
) -> PatientMap:
    """Build the patient graph of `cases` as they lie in a user's directories, with their headers and directories.

    `stored_links` are from `read_links`, if some of the cases were imported before. See `PatientMap` for the rest.
    """
    names = sorted({case.name for case in cases})
    return PatientMap(names, tables, content_hashes, find_links(cases, stored_links))


def find_links(cases: Sequence[Case], stored_links: Sequence[Link] = ()) -> list[Link]:
    """Return `stored_links` and the links of the headers and directories of `cases`, with placeholders marked."""
    image_paths = {case.name: case.images[0] for case in cases}
    links = [*find_directory_links(image_paths, stored_links), *find_header_links(image_paths)]
    for source in (Source.STUDY, Source.HEADER):
        placeholders = _find_placeholders(source, cases, links, stored_links)
        links = [link._replace(source=Source.PLACEHOLDER) if link.value in placeholders else link for link in links]
    return [*stored_links, *links]


def _find_placeholders(
    source: Source, cases: Sequence[Case], links: Sequence[Link], stored_links: Sequence[Link]
) -> set[str]:
    """Return the values of the header `source` that a whole set of scans shares, though nothing else joins them.

    The sets are all of `cases`, the labeled ones and the unlabeled DICOM series. A value in `stored_links` keeps its
    meaning, so that a later import does not split the patients of existing folds.
    """
    placeholders = {link.value for link in stored_links if link.source == Source.PLACEHOLDER}
    real_values = {link.value for link in stored_links if link.source == source}
    value_by_case = {link.case: link.value for link in links if link.source == source}
    if not value_by_case:
        return placeholders
    all_names = [case.name for case in cases]
    other_evidence = PatientMap(all_names, links=[link for link in links if link.source not in (source, Source.HEADER)])
    scopes = [
        (all_names, MIN_PATIENTS_PER_COHORT if source == Source.HEADER else NUM_FOLDS),
        ([case.name for case in cases if case.mask], NUM_FOLDS),
        ([case.name for case in cases if not case.mask and case.name in value_by_case], 2 * NUM_FOLDS),
    ]
    for names, min_patient_count in scopes:
        values = {value_by_case.get(name, "") for name in names}
        if len(values) == 1 and other_evidence.count_patients(names) >= min_patient_count:
            placeholders |= values - real_values
    return placeholders
