"""Install a third party's plugin for one test."""

from pathlib import Path


def install(folder: Path, package: str, source: str, *entry_points: str) -> None:
    """Lay out a plugin of one module in a folder, as pip would."""
    (folder / f"{package}.py").write_text(source)
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(["[ucx_md.domains]", *entry_points, ""]))
