"""Run nnU-Net's planning and preprocessing from Python, within the CPU allocation."""

from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

from nnunet_wtext.datasets.layout import REFERENCE_DIRECTORY, Dataset
from nnunet_wtext.integration.planner_processes import avoid_spawned_processes
from nnunet_wtext.plans.plan import load_plan
from nnunet_wtext.preprocessing.cache import PreprocessingCache
from nnunet_wtext.preprocessing.refresh import refresh_labeled_cases
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import override_environment

NUM_INTENSITY_SAMPLES = 10**7
"""A tenth of nnU-Net's number: still far more than its percentiles need, and seconds faster."""


def plan_dataset(dataset: Dataset) -> None:
    """Extract the fingerprint of `dataset` and write its plans with nnU-Net's default planner."""
    # The planner fails with nnUNet_n_proc_DA=0.
    with avoid_spawned_processes(), override_environment(nnUNet_n_proc_DA="1"):
        extractor = fingerprint_extractor.DatasetFingerprintExtractor(dataset.name, num_processes=1)
        extractor.num_foreground_voxels_for_intensitystats = NUM_INTENSITY_SAMPLES
        extractor.run(overwrite_existing=True)
        ExperimentPlanner(dataset.name).plan_experiment()


def preprocess_dataset(dataset: Dataset, configuration: str, plans_name: str = "nnUNetPlans") -> None:
    """Preprocess the labeled cases as `nnUNetv2_preprocess` does, but resumably and without worker processes."""
    plan = refresh_labeled_cases(load_plan(dataset, configuration, plans_name))
    cases = dataset.list_labeled_cases()
    PreprocessingCache(dataset.preprocessed / plan.data_identifier, plan).sync_cases(cases)
    for case in cases:
        reference_path = dataset.preprocessed / REFERENCE_DIRECTORY / f"{case.name}{plan.file_ending}"
        if case.mask and not reference_path.is_file():
            files.copy_file(case.mask, reference_path)
