"""Build a paper's methods paragraph from the settings that the checkpoints record."""

from importlib.metadata import version

import pandas as pd

from nnunet_wtext import __version__
from nnunet_wtext.checkpoints.schema import Checkpoint, get_training_state
from nnunet_wtext.integration.registry import TRAINER_MODULES, get_trainer_class
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.reporting.report_data import ReportData
from nnunet_wtext.training.semi.warmup import MAX_WARMUP_FRACTION
from nnunet_wtext.utils.files import Json

REFERENCES = {
    "Isensee et al., 2021": "Isensee F, Jaeger PF, Kohl SAA, Petersen J, Maier-Hein KH. nnU-Net: a self-configuring "
    "method for deep learning-based biomedical image segmentation. Nature Methods 18, 203-211, 2021.",
    "Tarvainen and Valpola, 2017": "Tarvainen A, Valpola H. Mean teachers are better role models. NeurIPS 2017.",
    "Chen et al., 2021": "Chen X, Yuan Y, Zeng G, Wang J. Semi-supervised semantic segmentation with cross pseudo "
    "supervision. CVPR 2021.",
    "Yang et al., 2023": "Yang L, Qi L, Feng L, Zhang W, Shi Y. Revisiting weak-to-strong consistency in "
    "semi-supervised semantic segmentation. CVPR 2023.",
    "Bai et al., 2023": "Bai Y, Chen D, Li Q, Shen W, Wang Y. Bidirectional copy-paste for semi-supervised medical "
    "image segmentation. CVPR 2023.",
    "Zhang et al.": "Zhang M, Wang L, Gu L, Ling T, Tao X. WT-BCP: wavelet transform based bidirectional copy-paste "
    "for semi-supervised medical image segmentation.",
    "Wang et al., 2021": "Wang H, et al. Patch-free 3D medical image segmentation driven by super-resolution "
    "technique and self-supervised guidance. MICCAI 2021.",
    "Jordan et al., 2024": "Jordan K, et al. Muon: an optimizer for hidden layers in neural networks. 2024.",
}
_NETWORK_DESCRIPTIONS = {
    "HaarUNet": "a U-Net on the Haar wavelet bands of its input, with a sub-pixel output layer",
    "XNetPlus": "the wavelet network XNet-Plus (Zhang et al.)",
    "PatchFreeNet": "a patch-free network (Wang et al., 2021)",
    "PlainConvUNet": "a U-Net",
    "ResidualEncoderUNet": "a U-Net with a residual encoder",
}
_OPTIMIZER_DESCRIPTIONS = {"muon": "Muon (Jordan et al., 2024)", "adamw": "AdamW", "sgd": "SGD with Nesterov momentum"}


def get_training_settings(plan: Plan, checkpoint: Checkpoint, fallback_steps: int | None) -> Json:
    """Return the settings that the methods text describes. The keys are stored in result.json.

    Args:
        plan: The model's plan.
        checkpoint: Its final checkpoint.
        fallback_steps: The step count for nnU-Net's own trainers, whose checkpoints do not record it. None if unknown.
    """
    state = get_training_state(checkpoint)
    options = {}
    if state:
        options = plan.options.model_dump(mode="json") | {"learning_rate": plan.options.effective_learning_rate}
    return {
        "trainer": checkpoint["trainer_name"],
        "network": plan.architecture["network_class_name"].rpartition(".")[2],
        "features": plan.architecture["arch_kwargs"].get("features_per_stage"),
        "patch_size": plan.patch_size,
        "spacing": plan.spacing,
        "batch_size": plan.batch_size,
        "steps": state.get("step", fallback_steps),
        "epochs": checkpoint["current_epoch"],
        "mirrored": bool(checkpoint.get("inference_allowed_mirroring_axes")),
        "teacher": bool(state.get("teacher_weights")),
        "options": options,
        "described_by_plans": state.get("described_by_plans", True),
    }


def build_methods_text(data: ReportData, summary: pd.DataFrame) -> tuple[str, list[str]]:
    """Return the methods paragraph, and the references that it cites. `summary` is from `summarize_scores`."""
    if settings := data.training_settings:
        sentences = [
            f"We used nnU-Net {version('nnunetv2')} (Isensee et al., 2021) with nnunet_wtext {__version__}.",
            data.design,
        ]
        for method in data.methods:
            if method in settings:
                sentences.append(_describe_training(method, settings[method]))
            if method in data.self_training_methods:
                sentences.append(
                    f"The training of {method} was the second of two stages with the same options and budget. The "
                    "first network trained on the labelled cases alone and segmented the unlabelled scans. The second, "
                    "newly initialised, trained on those masks and the labelled cases, and was scored."
                )
        sentences.append("The final checkpoint was scored, without post-processing.")
    else:
        sentences = [f"Masks were scored with nnunet_wtext {__version__}.", data.design]
    sentences += [*_describe_metrics(data), *_describe_statistics(summary)]
    text = " ".join(sentences)
    return text, [reference for citation, reference in REFERENCES.items() if citation in text]


def _describe_metrics(data: ReportData) -> list[str]:
    sentences = [
        "We report Dice, Jaccard, the 95th percentile of the Hausdorff distance (HD95), the average surface distance "
        "from the prediction (ASD), its symmetric form (ASSD) and the normalised surface Dice (NSD) at "
        f"{data.tolerance:g} mm, each averaged over classes, then over a patient's scans and then over patients."
    ]
    if data.scores["hd95_voxels"].notna().any():
        sentences.append("Distances in voxels ignore the spacing, and their HD95 pools both directions, as in MedPy.")
    if data.scores["miss"].any():
        sentences.append("A class in only one of the two masks scored Dice 0, and the image's diagonal as distance.")
    if data.scores["both_empty"].any():
        sentences.append(
            "A class in neither mask scored Dice 100 and distance 0 if another run predicted it in that scan, and was "
            "otherwise omitted for all runs."
        )
    return sentences


def _describe_statistics(summary: pd.DataFrame) -> list[str]:
    compared = summary.dropna(subset="difference")
    scopes = set(compared["scope"])
    sentences = []
    if "methods" in scopes:
        seed_counts = " or ".join(map(str, sorted(set(summary["seeds"]))))
        sentences.append(
            f"Each method was trained with {seed_counts} random seeds. Dice differences are paired by patient, with "
            "patients and runs as random factors: the margin of a 95% interval is the root sum of squares of the t "
            "margins over patients and over runs (with Welch's degrees of freedom), less their shared residual."
        )
    if "models" in scopes:
        sentences.append(
            "With a single run on either side, a Dice difference has a paired 95% t interval over patients, and "
            "describes the trained models, not their methods."
        )
    if compared["labels"].duplicated().any():
        sentences.append(
            "Tests against the baseline were two-sided at the 5% level, with Holm's correction within each label "
            "budget. The intervals are not corrected."
        )
    return sentences


def _describe_training(method: str, settings: Json) -> str:
    trainer_name = settings["trainer"]
    duration = f"{settings['steps']:,} steps" if settings["steps"] else f"{settings['epochs']:,} epochs"
    patch_size = " x ".join(f"{size:.4g}" for size in settings["patch_size"])
    spacing = " x ".join(f"{size:.4g}" for size in settings["spacing"])
    batches = f"batches of {settings['batch_size']} inputs of {patch_size} voxels at {spacing} mm"
    options = settings["options"]
    if options or trainer_name == "nnUNetTrainer":
        text = f"For {method} ({trainer_name}) we trained {_describe_network(settings)} for {duration}, on {batches}"
    else:  # a trainer outside the plugin may depart from its plans, and its checkpoint does not say where
        text = (
            f"For {method} we ran the trainer {trainer_name} for {duration}, with its own changes to plans that "
            f"specify {_describe_network(settings)} and {batches}"
        )
    if options:
        optimizer = _OPTIMIZER_DESCRIPTIONS[options["optimizer"]]
        text += f", with {optimizer} at an initial learning rate of {options['learning_rate']:g}"
    text += "."
    if settings["teacher"]:
        text += f" {_describe_warmup(options)}, {_describe_semi_supervised_step(trainer_name, options)}"
    if settings["mirrored"]:
        text += " Predictions were averaged over mirrored copies."
    return text


def _describe_network(settings: Json) -> str:
    if not settings.get("described_by_plans", True):
        return "the trainer's own network"
    class_name: str = settings["network"]
    text = _NETWORK_DESCRIPTIONS.get(class_name, class_name)
    features = settings["features"]
    if not features:
        return text
    if class_name == "HaarUNet":  # the Haar transform replaces the first stage
        features = features[1:]
    return f"{text} ({len(features)} stages of {features[0]} to {features[-1]} features)"


def _describe_warmup(options: Json) -> str:
    if not options["warmup"]:
        return "From the first step"
    text = f"After the first {options['warmup']:.0%} of the steps"
    if options.get("wait_for_classes") and options["warmup"] < MAX_WARMUP_FRACTION:
        text += f", or up to {MAX_WARMUP_FRACTION:.0%} while a class was not yet learnt"
    return text


def _describe_semi_supervised_step(trainer_name: str, options: Json) -> str:
    """Describe how the trainer used the unlabeled scans, in a clause that follows `_describe_warmup`."""
    if trainer_name not in TRAINER_MODULES:
        return f"it also trained on the unlabelled scans, with the step that {trainer_name} defines."
    trainer = get_trainer_class(trainer_name)
    weight = options.get("pseudo_weight", 1)
    mean_teacher = f"a mean teacher (Tarvainen and Valpola, 2017) with a decay of {options['ema_decay']:g}"
    match trainer_name.removeprefix("nnUNetTrainer"):
        case "MeanTeacher":
            return (
                f"the network also learnt to match the probabilities of {mean_teacher} on the unlabelled scans, by a "
                f"squared error whose weight rose to {weight * trainer.consistency_weight:g}."
            )
        case "CPS":
            return (
                "two differently initialised networks also learnt from each other's hard pseudo-labels of the "
                f"unlabelled scans, with CutMix and a weight of {weight * trainer.cross_weight:g} (cross pseudo "
                "supervision; Chen et al., 2021). The first network was scored."
            )
        case "UniMatch":
            labeler = mean_teacher if options["ema_decay"] else "the network itself"
            return (
                f"{labeler} labelled a weak view of the unlabelled scans. Voxels with a confidence of at least "
                f"{options['confidence']:g} supervised two strong views with CutMix, and a view with feature dropout "
                "(UniMatch; Yang et al., 2023)."
            )
    text = f"{mean_teacher} labelled the unlabelled scans."
    if trainer_name.endswith("BCP") and options["paste_share"]:
        citations = "Bai et al., 2023"
        if trainer_name.endswith("WTBCP"):
            citations += "; Zhang et al."
        text += f" {options['paste_share']:.0%} of those later steps used bidirectional copy-paste ({citations})."
    return text
