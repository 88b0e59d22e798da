"""Users' functions as programs: never stale, and compiled once for each structure."""

from jaxlik.tracing.lanes import in_lanes
from jaxlik.tracing.rowwise import trace_rows
from jaxlik.tracing.scalars import scalars_first
from jaxlik.tracing.sealed import unless_unchanged
from jaxlik.tracing.settings import (
    TraceSettings,
    check_precision,
    get_trace_context,
    get_trace_settings,
    use_trace_settings,
)
from jaxlik.tracing.traced import Program, Traced, check_current, trace
from jaxlik.tracing.zeros import strong_zeros

__all__ = [
    "Program",
    "TraceSettings",
    "Traced",
    "check_current",
    "check_precision",
    "get_trace_context",
    "get_trace_settings",
    "in_lanes",
    "scalars_first",
    "strong_zeros",
    "trace",
    "trace_rows",
    "unless_unchanged",
    "use_trace_settings",
]
