"""LangGraph's longer path to the two computed keys."""

from aiograph.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]
