"""Mixtures of Gaussians, and their update."""

from .mixture import Mixture
from .update import for_each_component, mixture_posterior, reweight_gaussians, updated_components

__all__ = ["Mixture", "for_each_component", "mixture_posterior", "reweight_gaussians", "updated_components"]
