"""Preprocess the unlabeled scans on first use, and exclude those of a fold's validation patients."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.datasets.case_index import CaseIndex
from nnunet_wtext.datasets.cases import Case, find_cases
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_UNLABELED, Dataset
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, hash_preprocessed_case
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.cache import PreprocessingCache

logger = logging.getLogger(__name__)


def prepare_unlabeled_cases(plan: Plan) -> dict[PreprocessedCase, str]:
    """Preprocess the new and changed unlabeled scans for a resolved `plan`. Return the digest of each case's voxels."""
    dataset = Dataset(plan.dataset_name)
    extra_subset = plan.options.unlabeled
    subsets = [IMAGES_UNLABELED]
    if extra_subset and extra_subset != IMAGES_UNLABELED:
        subsets.append(extra_subset)

    unlabeled: dict[PreprocessedCase, str] = {}
    for subset in subsets:
        # A sibling of the labeled cases' directory, since nnU-Net empties that and treats its contents as labeled.
        cache = PreprocessingCache(dataset.preprocessed / f"{plan.data_identifier}__{subset}", plan)
        digests = _prepare_subset(dataset, subset, cache, is_required=subset == subsets[-1])
        if subset == extra_subset and not digests:
            fix = "correct the option `unlabeled`"
            raise DataError(ValidationIssue(Path(dataset.name, subset), "holds no scans", fix))
        for name, digest in digests.items():
            unlabeled[PreprocessedCase(cache.directory, name)] = digest
    if not unlabeled:
        raise WtextError(
            f"{dataset.name} has no unlabeled scans in {IMAGES_UNLABELED}/. Add some with "
            f"`wtext import --id {dataset.number} --unlabeled FOLDER`, or train with nnUNetTrainerSupervised."
        )
    return unlabeled


def _prepare_subset(dataset: Dataset, subset: str, cache: PreprocessingCache, is_required: bool) -> dict[str, str]:
    """Update `cache` from the raw directory `subset`, and return the digests by case name.

    Without raw scans, use the cached cases. If `is_required`, raise when the raw dataset and the cache are both absent.
    """
    cases: list[Case] = []
    if dataset.has_raw:
        cases, warnings = find_cases(dataset.raw / subset, cache.plan.num_channels, cache.plan.file_ending)
        for warning in warnings:
            logger.warning("%s", warning)
    if cases:
        digests = cache.update_cases(cases)
        num_unused = len(set(cache.list_cached_names()) - set(digests))
        if num_unused:
            logger.info("%d preprocessed scan(s) are no longer in %s, and are not used.", num_unused, subset)
        return digests
    if cache.list_cached_names() or (is_required and not dataset.has_raw):
        digests = cache.read_digests()
        logger.info("%s has no scans here, so the %d in %s are used.", subset, len(digests), cache.directory)
        return digests
    return {}


def exclude_held_out_patients(
    unlabeled: dict[PreprocessedCase, str], held_out: Sequence[PreprocessedCase], case_index: CaseIndex
) -> list[PreprocessedCase]:
    """Return the `unlabeled` cases that are neither of a patient in `held_out` nor a renamed copy of such a scan.

    `unlabeled` maps each case to its digest, as `prepare_unlabeled_cases` returns it.
    """
    unlabeled_names = [case.name for case in unlabeled]
    held_out_names = [case.name for case in held_out]
    held_out_hashes = [case_index.content_hashes.get((IMAGES_TR, name), "") for name in held_out_names]
    excluded_names = set(case_index.find_related_cases(unlabeled_names, held_out_names, held_out_hashes))
    if not all(held_out_hashes):
        # The raw scans were never hashed, so compare the preprocessed voxels.
        held_out_digests = {hash_preprocessed_case(case.directory, case.name) for case in held_out}
        excluded_names |= {case.name for case, digest in unlabeled.items() if digest in held_out_digests}
    remaining_cases = [case for case in unlabeled if case.name not in excluded_names]
    if not remaining_cases:
        raise WtextError(
            "Every unlabeled scan belongs to one of this fold's validation patients. "
            "Add others with `wtext import --unlabeled`, or train another fold."
        )
    return remaining_cases
