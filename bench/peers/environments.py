"""Virtual environments for the peers, whose dependencies conflict with Turnkeep's and with each other's."""

import subprocess
import sys
from pathlib import Path

PEERS_DIRECTORY = Path(__file__).parent


def ensure_venv(name: str) -> Path:
    """Install `NAME-requirements.txt` if it has changed since the last installation, and return the `bin` directory."""
    directory = PEERS_DIRECTORY.parent.parent / f".venv-{name}"
    requirements_path, stamp_path = PEERS_DIRECTORY / f"{name}-requirements.txt", directory / "installed.txt"
    if not stamp_path.exists() or stamp_path.read_text() != requirements_path.read_text():
        print(f"Installing {requirements_path.name} into {directory.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run(
            [directory / "bin" / "pip", "install", "--quiet", "--requirement", requirements_path], check=True
        )
        stamp_path.write_text(requirements_path.read_text())
    return directory / "bin"
