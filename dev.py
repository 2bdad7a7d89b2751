"""Run a task in this checkout's own environment, .venv, which is made on first use.

python3 dev.py demo | test | lint [further arguments]
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
VERSION = (ROOT / ".python-version").read_text().strip()
LATEST_NNUNET = "nnunetv2>=2.9.2,<2.10"
OLDEST_NNUNET = "nnunetv2==2.8.1"
OLDEST_NNUNET_DIRECTORY = BIN.parent / "oldest-nnunet"
PYTEST = ["pytest", "-n", "2", "--dist", "worksteal"]
TASKS = {
    "demo": [["wtext", "demo"]],
    "test": [PYTEST],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
}


def has_required_version(python: list) -> bool:
    if not shutil.which(python[0]):
        return False
    code = "import sys; print('%d.%d' % sys.version_info[:2])"
    return subprocess.run([*python, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout.strip() == VERSION


def find_python() -> list:
    """Return the command that starts the Python of .python-version, whichever one runs this script."""
    launchers = [[sys.executable], [f"python{VERSION}"], ["py", f"-{VERSION}"]]
    launchers.append(["uv", "run", "--no-project", "--no-python-downloads", "--python", VERSION, "python"])
    for python in launchers:
        if has_required_version(python):
            return python
    sys.exit(
        f"This needs Python {VERSION}, the newest that scikit-image and ONNX Runtime are built for. Get it with "
        f"`uv python install {VERSION}`, `pyenv install {VERSION}` or from python.org, then run this again."
    )


def install() -> None:
    """Create or update .venv, unless it was installed from the current sources."""
    # The hook is copied, not linked, so a change to it needs a new install too.
    sources = [ROOT / "dev.py", ROOT / ".python-version", ROOT / "pyproject.toml", *sorted(ROOT.glob("hook/*.*"))]
    expected_stamp = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    stamp = BIN.parent / "installed"
    if stamp.is_file() and stamp.read_text() == expected_stamp:
        return
    if not (has_required_version([str(BIN / "python")]) and shutil.which("pip", path=BIN)):
        subprocess.run([*find_python(), "-m", "venv", "--clear", BIN.parent], check=True, cwd=ROOT)
    print("Installing into .venv. The first time, this fetches PyTorch and takes some minutes.", flush=True)
    pip_install = [BIN / "python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip_install, "--editable", f"{ROOT}[dev]"], check=True)
    # pip picks nnU-Net 2.8 where an index lacks the newest batchgeneratorsv2, which 2.9 asks for but runs without.
    subprocess.run([*pip_install, "--no-deps", LATEST_NNUNET], check=True)
    subprocess.run(
        [*pip_install, "--no-deps", "--upgrade", "--target", OLDEST_NNUNET_DIRECTORY, OLDEST_NNUNET], check=True
    )
    stamp.write_text(expected_stamp)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    install()
    for program, *arguments in TASKS[sys.argv[1]]:
        if status := subprocess.call([BIN / program, *arguments, *sys.argv[2:]], cwd=ROOT):
            sys.exit(status)
    if sys.argv[1:] == ["test"]:
        print(f"Running the end-to-end tests under {OLDEST_NNUNET}.", flush=True)
        environment = os.environ | {"PYTHONPATH": str(OLDEST_NNUNET_DIRECTORY)}
        sys.exit(subprocess.call([BIN / PYTEST[0], *PYTEST[1:], "-m", "end_to_end"], cwd=ROOT, env=environment))


if __name__ == "__main__":
    main()
