"""Start-up, logging and error output of the commands."""

import logging
import shutil

from nnunet_wtext.utils.logs import PACKAGE_LOGGER
from tests.helpers import run_command, run_wtext


def test_help_does_not_import_torch():
    code = "from nnunet_wtext.cli.main import main; main()"
    process = run_command("python", "-X", "importtime", "-c", code, "--help")
    assert "benchmark" in process.stdout
    assert "torch" not in process.stderr


def test_default_trainer_lookup_does_not_import_plugin_trainers():
    code = (
        "import sys; from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find;"
        "print(find('nnUNetTrainer').__module__, 'nnunet_wtext.trainers' in sys.modules);"
        "print(find('nnUNetTrainerWTBCP').__module__, 'timm' in sys.modules)"
    )
    expected = ["nnunetv2.training.nnUNetTrainer.nnUNetTrainer", "False", "nnunet_wtext.trainers.wtbcp", "False"]
    assert run_command("python", "-c", code).stdout.split() == expected


def test_info_goes_to_stdout_and_warnings_to_stderr(monkeypatch):
    def check_dataset(id_or_name):
        logger = logging.getLogger("nnunet_wtext.preprocessing.checks")
        logger.info("info message")
        logger.warning("warning message")
        return []

    monkeypatch.setattr("nnunet_wtext.preprocessing.checks.check_dataset", check_dataset)
    previous_handlers = list(PACKAGE_LOGGER.handlers)
    result = run_wtext("check", 1)
    assert result.stdout == "info message\n0 error(s), 0 warning(s)\n"
    assert result.stderr == "warning message\n"
    assert PACKAGE_LOGGER.handlers == previous_handlers


def test_errors_print_a_remedy_and_no_traceback(dataset):
    shutil.rmtree(dataset.raw / "imagesUnlabeled")
    remedy_by_command = {
        "wtext configure 1 x epoch=3": "Did you mean 'epochs'",
        "nnUNetv2_train 1 3d_fullres 0 -tr nnUNetTrainerWTBCP -device cpu": "wtext import --id 1 --unlabeled",
    }
    for command, remedy in remedy_by_command.items():
        process = run_command(*command.split(), check=False)
        assert process.returncode == 1
        assert remedy in process.stderr
        assert "Traceback" not in process.stderr
