"""Records requests, steps and GPU watermarks inside an inference engine."""

from taillens_probe.probe import Probe

__all__ = ["Probe"]
