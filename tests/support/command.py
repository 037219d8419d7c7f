"""Run Python or `ucx-md` in a fresh process, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

UCX_MD = (sys.executable, "-m", "ucx_md")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def import_path(folder: Path) -> str:
    """Return this process's PYTHONPATH with `folder` put first."""
    return os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])


def environment(path: Path | None = None, **variables: str) -> dict[str, str]:
    """Copy the environment without its UCXMD_ options, and add `variables` and an import path."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("UCXMD_")}
    if path is not None:
        inherited["PYTHONPATH"] = import_path(path)
    return inherited | variables


def run(*command, status: int = 0, path: Path | None = None, fds=(), **variables: str):
    """Run a command, assert that it exits with `status`, and return the finished process."""
    result = subprocess.run(
        command,
        env=environment(path, **variables),
        pass_fds=fds,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == status, f"{result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def python(program: str, **keywords):
    return run(sys.executable, "-c", program, **keywords)


def ucx_md(*arguments: str, **keywords):
    return run(*UCX_MD, *arguments, **keywords)
