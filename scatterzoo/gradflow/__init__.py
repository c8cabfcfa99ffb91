"""Query the autograd graph, override a gradient, and name the line that cut one."""

from scatterzoo.gradflow._allow import allow

__all__ = ["allow"]
