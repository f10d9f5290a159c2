"""Decide what enters a model's context window, and record the decision."""

from lanescope.budgeter import Budgeter
from lanescope.content.chunks import Chunk
from lanescope.content.recall import recall, recall_tool
from lanescope.errors import LanescopeError, RequiredOverflow
from lanescope.providers.usage import Usage
from lanescope.request.call import Call
from lanescope.request.context import Context
from lanescope.rollouts.following import Rollout
from lanescope.selection.allocation import allocate, verify
from lanescope.selection.candidate import Candidate, Form, SourceRange, TokenCount, load_candidates
from lanescope.selection.exact import solve_exact
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.export import export_to_collector

__all__ = [
    "Budgeter",
    "Call",
    "Candidate",
    "Chunk",
    "Context",
    "Form",
    "LanescopeError",
    "Manifest",
    "Policy",
    "RequiredOverflow",
    "Rollout",
    "SourceRange",
    "TokenCount",
    "Usage",
    "allocate",
    "export_to_collector",
    "load_candidates",
    "recall",
    "recall_tool",
    "solve_exact",
    "verify",
]
