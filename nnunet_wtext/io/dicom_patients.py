"""Derive patient codes from DICOM headers, and keep patient names out of paths.

Imported datasets store these codes in their case names and groups.csv, so the hashing must never change.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_PLACEHOLDER_NAMES = {"anonymous", "anonymized", "anon", "patient", "unknown"}
_PLACEHOLDER_PATTERN = re.compile(
    r"(anon(ym(ous|i[sz]ed|e)?)?|de(id|identified)|unknown|removed|redacted|hidden|none|null|empty|default|dummy"
    r"|test|patient|subject|name|first|last|id|no|na|x|0)*"
)
_UMLAUT_SPELLINGS = str.maketrans({"\u00e4": "ae", "\u00f6": "oe", "\u00fc": "ue", "\u00f8": "oe", "\u00e5": "aa"})


class PatientEvidence(NamedTuple):
    """Codes of the tags that identify a series' patient. A code is "" if its tag is empty or a known placeholder.

    A de-identification tool may also give one arbitrary value to every patient. Only a comparison of several series
    shows that: they then share `patient_id`, but differ in `name`, `birth_date` or `sex`. Those three have few
    possible values, so their codes can be reversed by trial: compare them, but do not store them.
    """

    patient_id: str
    study: str
    name: str
    birth_date: str
    sex: str


class PatientTags(NamedTuple):
    """The identifying tags of one file. They must not be printed or stored."""

    patient_id: str = ""
    """The tag's bytes as UTF-8 with surrogate escapes, regardless of SpecificCharacterSet."""
    name: str = ""
    """Decoded by SpecificCharacterSet."""
    undecoded_name: str = ""
    """As `patient_id`. An export may write these bytes to a directory name unchanged."""
    birth_date: str = ""
    sex: str = ""
    study_uid: str = ""
    series_uid: str = ""

    @property
    def pseudonym(self) -> str:
        """The code of the PatientID. One without a digit may be shared by patients, so a UID replaces it."""
        has_digit = re.search(r"\d", self.patient_id)
        return _make_code(self.patient_id if has_digit else self.study_uid or self.series_uid)

    @property
    def evidence(self) -> PatientEvidence:
        """The codes of the tags. `evidence.patient_id` equals `pseudonym` for a real PatientID with a digit."""
        name = " ".join(re.findall(r"[^\W_]+", _fold_text(self.name)))
        values = (self.patient_id, self.study_uid, name, self.birth_date, self.sex)
        return PatientEvidence(*("" if is_placeholder(value) else _make_code(value) for value in values))


def is_placeholder(value: str) -> bool:
    """Return whether the tag `value` is empty, all zeros, or made of words such as "ANONYMOUS"."""
    return bool(_PLACEHOLDER_PATTERN.fullmatch(re.sub(r"[\W_]", "", value.casefold())))


def hash_to_digits(text: str) -> str:
    """Return nine decimal digits of the SHA-256 of `text`."""
    return str(int(hashlib.sha256(text.encode(errors="replace")).hexdigest(), 16))[-9:]


def _make_code(identifier: str) -> str:
    return "anon" + hash_to_digits(identifier)


def _fold_text(text: str) -> str:
    """Remove case and diacritics, so that neither the file system's normal form nor an ASCII export matters."""
    characters = unicodedata.normalize("NFKD", text.casefold())
    return unicodedata.normalize("NFC", "".join(char for char in characters if not unicodedata.combining(char)))


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", _fold_text(text))


def _count_columns(word: str) -> int:
    """Return the display width of `word`. A Chinese, Japanese or Korean character counts as two letters."""
    return sum(2 if unicodedata.east_asian_width(char) == "W" else 1 for char in word)


def _list_name_words(tags: PatientTags) -> list[str]:
    """List the spellings of the name that a path may contain. A name with a digit is a pseudonym already."""
    if re.search(r"\d", tags.name):
        return []
    words = []
    for name in (*tags.name.split("="), tags.name.casefold().translate(_UMLAUT_SPELLINGS), tags.undecoded_name):
        components = [word for word in _split_words(name) if word not in _PLACEHOLDER_NAMES]
        words += [*components, "".join(components[:2]), "".join(components[1::-1])]
    if not tags.undecoded_name.isascii():
        words += _fold_text(tags.undecoded_name).split("^")
    return [word for word in words if _count_columns(word) > 1 and word not in _PLACEHOLDER_NAMES]


class PathPseudonymizer:
    """Replaces each path component that contains a patient's name."""

    def __init__(self, tags_by_path: Iterable[tuple[Path, PatientTags]]) -> None:
        """Collect the names from one file of each series."""
        self.pseudonym_by_word: dict[str, str] = {}
        self.pseudonyms_by_part: dict[str, set[str]] = defaultdict(set)
        for path, tags in tags_by_path:
            for part in path.parts:
                self.pseudonyms_by_part[part].add(tags.pseudonym)
            self.pseudonym_by_word |= dict.fromkeys(_list_name_words(tags), tags.pseudonym)
        self.long_words = {word for word in self.pseudonym_by_word if _count_columns(word) > 3}

    def __call__(self, parts: Iterable[str]) -> list[str]:
        """Return `parts`, with a code for each that contains a name."""
        return [self._pseudonymize_part(part) for part in parts]

    def _pseudonymize_part(self, part: str) -> str:
        words = _split_words(part)
        text = _fold_text(part)
        matches = [
            pseudonym
            for word, pseudonym in self.pseudonym_by_word.items()
            if word in words or (word in self.long_words and word in text)
        ]
        if not matches:
            return part
        part_pseudonyms = self.pseudonyms_by_part.get(part, set())
        pseudonym = min(part_pseudonyms) if len(part_pseudonyms) == 1 else matches[0]
        return f"{pseudonym}-{hash_to_digits(part)[:4]}"
