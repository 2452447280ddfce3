"""Lets `vllm serve` run without a GPU: a platform whose worker sleeps for each step. For vLLM 0.26."""

from pathlib import Path


def install(folder: Path) -> list[Path]:
    """vLLM finds a platform by its entry point. Returns what must be on its PYTHONPATH."""
    (info := folder / "emulated_vllm-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: emulated-vllm\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nemulated = {__name__}:platform_name\n")
    return [folder, Path(__file__).parents[2]]


def platform_name() -> str:
    return f"{__name__}.device.EmulatedPlatform"
