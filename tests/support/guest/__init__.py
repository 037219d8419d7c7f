"""Run a command in a QEMU guest that has no network card.

The guest sees this machine's files under a RAM overlay, so it runs the same Python and the same
build. `.ci/install-guest` prepares its kernels: a current one with Soft-RoCE (rxe0), and
Linux 5.10.
"""

import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

SOFT_ROCE = Path(os.environ.get("TEST_GUEST_DIR") or "/var/cache/ucx-md-guest")
LINUX_5_10 = SOFT_ROCE / "5.10"
_QEMU = "qemu-system-x86_64"
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


def lacking(kernel: Path = SOFT_ROCE) -> str | None:
    """Return the reason why no guest can run here, or None if one can."""
    if platform.machine() != "x86_64":
        return f"the guest needs an x86-64 host, not {platform.machine()}"
    for folder in (*Path(__file__).parents, *Path(sys.executable).resolve().parents):
        if not os.access(folder, os.R_OK):
            return f"the guest can enter only folders that this user may list: {folder}"
    needs = {
        _QEMU: shutil.which(_QEMU),
        "iproute2's rdma": shutil.which("rdma", path=_PATH),
        "ibverbs-providers": os.path.exists("/etc/libibverbs.d/rxe.driver"),
        f"a kernel in {kernel}": (kernel / "vmlinuz").exists(),
    }
    absent = ", ".join(name for name, found in needs.items() if not found)
    return f"the guest needs {absent}: run .ci/install-guest" if absent else None


def _initramfs(kernel: Path) -> bytes:
    """Return a cpio archive in the "newc" format."""
    files = [Path(__file__).with_name("init"), kernel / "busybox", *kernel.glob("modules/*")]
    archive = bytearray()
    for name, data in [*((file.name, file.read_bytes()) for file in files), ("TRAILER!!!", b"")]:
        header = (0, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (f"070701{''.join(f'{n:08x}' for n in header)}{name}\0".encode(), data):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def _share(tag: str, folder: object, options: str) -> list[str]:
    path = str(folder).replace(",", ",,")
    return ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,{options}"]


def run(
    command: Sequence[object],
    *,
    cwd: Path,
    variables: Mapping[str, str],
    timeout: float,
    kernel: Path = SOFT_ROCE,
) -> tuple[int, str]:
    """Run a command as the guest's root, and return its status and its output."""
    words = ["env", f"PATH={_PATH}", *map("=".join, variables.items()), *map(str, command)]
    with tempfile.TemporaryDirectory() as name:
        job = Path(name)
        (job / "command").write_text(f"cd {shlex.quote(str(cwd))} && exec {shlex.join(words)}\n")
        (job / "rdma").write_text(shutil.which("rdma", path=_PATH))
        (job / "initramfs").write_bytes(_initramfs(kernel))
        qemu = [
            *(_QEMU, "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "2G"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", kernel.resolve() / "vmlinuz", "-initrd", "initramfs"),
            *("-serial", "file:console", "-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
            *_share("host", "/", "readonly=on,multidevs=remap"),
            *_share("job", job, "multidevs=remap"),
        ]
        try:
            # QEMU gets only PATH, so that it does not inherit a sanitizer preloaded for the tests.
            ended = subprocess.run(
                qemu,
                cwd=job,
                env={"PATH": _PATH},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=timeout,
                check=False,
            ).stderr
        except subprocess.TimeoutExpired:
            ended = f"stopped after {timeout} s"

        status, output, console = (
            file.read_text(errors="replace") if file.exists() else ""
            for file in (job / "status", job / "output", job / "console")
        )
    if not status:
        raise RuntimeError(f"the guest gave no status: {ended}\n{output}\n{console}")
    return int(status), output
