"""Query the autograd graph, override a gradient, and name the line that cut one.

Everything here works on any PyTorch code, and costs nothing while it is not in use.
"""

from scatterzoo.gradflow._allow import allow
from scatterzoo.gradflow._check import GradientCheck, Mismatch, check_gradient
from scatterzoo.gradflow._custom import custom_gradient, override_gradient
from scatterzoo.gradflow._explain import explain
from scatterzoo.gradflow._graph import GraphPath, gradients, path
from scatterzoo.gradflow._report import Cut, NonFinite, Report

__all__ = [
    "Cut",
    "GradientCheck",
    "GraphPath",
    "Mismatch",
    "NonFinite",
    "Report",
    "allow",
    "check_gradient",
    "custom_gradient",
    "explain",
    "gradients",
    "override_gradient",
    "path",
]
