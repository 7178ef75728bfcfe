"""Each step of a plan, behind one call."""

from ..._base import Results
from ..plan import Method, Step
from ..problem import Problem, Solver, as_solution_of, multiplied_out
from . import hard_gain, reduced_view, reduction, stages, view
from .exchange import solve as solve_by_exchange
from .form import Request


def solve_by(step: Step, p: Problem, request: Request, solver: Solver) -> Results:
    """The wanted fields of the Solution and the status. `solver` takes any other problem that the step poses."""
    posed = multiplied_out(p)
    posed = posed.in_double() if step.in_double and request.routines.has_float64 else posed
    match step.method:
        case Method.INFORMATION | Method.GAIN:
            results = stages.solve(posed, step, request)
        case Method.HARD_GAIN:
            results = hard_gain.solve(posed, request)
        case Method.EXCHANGE:
            results = solve_by_exchange(posed, request.wanted)
        case Method.REDUCTION if p.view is not None:
            results = reduced_view.solve(posed, request.wanted, solver, bool(request.moving))
        case Method.REDUCTION:
            results = reduction.solve(posed, request.wanted, solver, bool(request.moving))
        case Method.WITHOUT_VIEW:
            results = view.solve(posed, request.wanted, solver)
    return as_solution_of(p, {name: results[name] for name in {*request.wanted, "status"}})
