"""The posterior cost, and the check that an estimate minimises it."""

from .cost import Verification, posterior_cost, verify

__all__ = ["Verification", "posterior_cost", "verify"]
