"""Split a case name or a directory name into tokens, and classify them."""

import re

Tokens = tuple[str, ...]

_NUMBERED_SCAN_TOKENS = {
    *("frame", "fr", "visit", "v", "session", "ses", "timepoint", "tp", "t", "time", "followup", "fu", "phase"),
    *("slice", "tile", "patch", "crop", "echo", "run", "repeat", "rep", "day", "week", "month", "fraction", "fx"),
    *("z", "rater", "reader", "observer", "annotator"),
}
"""Tokens that distinguish the scans of one patient if a number follows them."""
_SCAN_TOKENS = {
    *("baseline", "bl", "followup", "pre", "post", "preop", "postop", "rescan", "retest", "ed", "es", "left", "right"),
    *("flair", "adc", "dwi", "ct", "mr", "mri", "pet", "arterial", "venous", "inhale", "exhale", "rest", "stress"),
    *("before", "after", "od", "os", "native", "contrast", "noncontrast", "portal", "delayed", "planning", "cbct"),
    *("axial", "coronal", "sagittal", "supine", "prone", "systole", "diastole", "inspiration", "expiration"),
    *("aug", "augmented", "flip", "flipped", "rotated", "copy"),
}
"""Tokens that distinguish the scans of one patient without a number."""
COHORT_TOKENS = {
    *("site", "center", "centre", "hospital", "cohort", "batch"),
    *("vendor", "scanner", "task", "dataset", "fold"),
}
SUBSET_TOKENS = {
    *("train", "training", "test", "testing", "val", "valid", "validation", "holdout", "set", "all", "new", "old"),
    *("labeled", "labelled", "unlabeled", "unlabelled", "pool", "extra", "data", "raw", "export", "patients", "cases"),
    *("image", "images", "imagestr", "imagests", "img", "imgs", "scan", "scans", "dicom", "dcm", "nifti", "nii", "png"),
    *("anat", "w"),
}
"""Tokens of directories that divide the files, not the patients."""
DIAGNOSIS_TOKENS = {
    *("normal", "abnormal", "healthy", "control", "controls", "disease", "diseased", "positive", "negative"),
    *("benign", "malignant", "tumor", "tumour", "cancer", "lesion", "hgg", "lgg", "male", "female"),
    *("covid", "pneumonia", "tuberculosis", "glioma", "meningioma", "pituitary", "metastasis", "glaucoma", "stroke"),
}
_YEAR = r"(?:19|20)\d\d"
_MONTH = r"(?:0[1-9]|1[0-2])"
_DAY = r"(?:0[1-9]|[12]\d|3[01])"
_DATE_PATTERN = re.compile(
    rf"(?<!\d)(?:{_YEAR}([-_.]?){_MONTH}\1{_DAY}(?:t?[0-2]\d[0-5]\d[0-5]\d)?"
    rf"|(?:{_MONTH}([-.]){_DAY}\2|{_DAY}([-.]){_MONTH}\3){_YEAR})(?!\d)"
)
_QUANTITY_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:\d{1,2}(?:\.\d+)?(?:mo|months?|wks?|weeks?|days?|ch|mm)|(?:1\.5t|[37]t|[234]d)(?=[-_ ].*\d))"
    r"(?![a-z0-9])"
)
"""A follow-up time, a cardiac view, a slice thickness, a field strength or a number of dimensions."""
_SIDE_PREFIX_PATTERN = re.compile(r"^[lr][-_ ](?=\d\d)")
_MIN_LONG_ID_DIGITS = 6
MAX_SCANS_PER_PATIENT = 4
"""A word or a year that more names share denotes a cohort, not a patient."""


def is_year(token: str) -> bool:
    """Return whether `token` is a year from 1900 to 2099."""
    return bool(re.fullmatch(_YEAR, token))


def is_long_id(token: str) -> bool:
    """Return whether `token` is a number that is too large to count scans or slices."""
    return token.isdigit() and len(token.lstrip("0")) >= _MIN_LONG_ID_DIGITS


def has_digit(token: str) -> bool:
    """Return whether `token` is a number or a code."""
    return any(character.isdigit() for character in token)


def tokenize_name(name: str) -> Tokens:
    """Split `name` into runs of letters and of digits. A code like a0s9v9 stays whole.

    A date, or a quantity such as 6mo, becomes "@" and its digits. A leading side, as in l_001, is dropped.
    """
    marked_name = _SIDE_PREFIX_PATTERN.sub("", name)
    for pattern in (_DATE_PATTERN, _QUANTITY_PATTERN):
        marked_name = pattern.sub(lambda match: " @" + re.sub(r"\D", "", match[0]) + " ", marked_name)
    tokens: list[str] = []
    for field in re.findall(r"@\d+|[^\W_]+", marked_name):
        runs = re.findall(r"@?\d+|\D+", field)
        if len(runs) > 3:
            tokens.append(field)
        else:
            tokens.extend(runs)
    return tuple(tokens)


def strip_scan_tokens(tokens: Tokens) -> Tokens:
    """Drop dates, quantities, `_SCAN_TOKENS`, and `_NUMBERED_SCAN_TOKENS` with their numbers."""
    max_digit_count = max((len(token) for token in tokens[2:] if token.isdigit()), default=1)
    numbered_indices: set[int] = set()
    for index, token in enumerate(tokens[:-1]):
        is_patient_id = index == 0 and len(token) <= 2 and len(tokens[1]) > max_digit_count  # v001_2, unlike v2_001
        if token in _NUMBERED_SCAN_TOKENS and tokens[index + 1].isdigit() and not is_patient_id:
            numbered_indices |= {index, index + 1}
    return tuple(
        token
        for index, token in enumerate(tokens)
        if index not in numbered_indices and token not in _SCAN_TOKENS and not token.startswith("@")
    )
