"""The one rule for the derivatives of a posterior, and the two methods that feed it."""

from .of_exchange import ExchangeCotangent, exchange_tangent, failures
from .of_information import linearise

__all__ = ["ExchangeCotangent", "exchange_tangent", "failures", "linearise"]
