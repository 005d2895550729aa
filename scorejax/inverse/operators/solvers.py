"""Adjoints, norms and proximal solves for any differentiable function, on Lineax and Optimistix.

Each solve reports whether it converged, and has implicit gradients. Each starts from `z`, which is
the solution wherever the data is uninformative. Those directions converge the slowest.

The derivative rules of Lineax and Optimistix raise through a host callback, which prevents caching
and export. The rules here replace them, and return NaN if their linear solve fails.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Inexact, PRNGKeyArray

from scorejax._arrays import as_inexact, squared_norm
from scorejax._types import PyTree

Operator = Callable[[Array], Array]

# A well-posed problem takes far fewer steps. These limits bound the time of an ill-posed one.
MAX_SOLVER_STEPS = 1000
_MAX_LEVENBERG_MARQUARDT_STEPS = 100


class Solution(NamedTuple):
    """The result of a solve.

    Attributes:
        x: The minimizer.
        converged: Whether the solver reached its tolerance. A closed form always does.
    """

    x: Array
    converged: Array | bool = True


def check_solve_override(cls: type, *removed_methods: str) -> None:
    """Raise `TypeError` if `cls` has any of `removed_methods`, and check what its `solve` returns.

    Without these checks a removed method would be ignored, and an array with two rows would be
    unpacked as a `Solution`.
    """
    for name in removed_methods:
        if name in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines `{name}`, which the library does not call. Move its code "
                "to `solve`, and return `scorejax.Solution(x)`."
            )
    solve = vars(cls).get("solve")
    if solve is None:
        return

    @functools.wraps(solve)
    def checked_solve(*args: object, **kwargs: object) -> Solution:
        solution = solve(*args, **kwargs)
        if not isinstance(solution, Solution):
            raise TypeError(
                f"{cls.__name__}.solve must return a Solution, not {type(solution).__name__}. "
                "Return `scorejax.Solution(x)`."
            )
        return solution

    setattr(cls, "solve", checked_solve)  # noqa: B010


def adjoint(operator: Operator, x: Inexact[ArrayLike, "..."]) -> Operator:
    """Return the conjugate transpose of the Jacobian of `operator` at `x`, as a function.

    For a linear operator only the shape and dtype of `x` matter. If `x` is real and the operator's
    values are complex, the adjoint takes the real part.

    Examples:
        >>> sj.adjoint(jnp.diff, jnp.zeros(3))(jnp.ones(2)).tolist()
        [-1.0, 0.0, 1.0]
    """
    _, vjp = jax.vjp(operator, as_inexact(x))
    return lambda residual: jnp.conj(vjp(jnp.conj(residual))[0])


def operator_norm(
    key: PRNGKeyArray, operator: Operator, x: Inexact[ArrayLike, "..."], *, num_steps: int = 30
) -> Float[Array, ""]:
    """Return the largest singular value of `operator`'s Jacobian at `x`, by power iteration."""
    x = as_inexact(x)
    _, jacobian = jax.linearize(operator, x)
    transpose = adjoint(jacobian, x)

    def normalize(v: Array) -> Array:
        return v / jnp.sqrt(squared_norm(v)).astype(v.dtype)

    v = normalize(jax.random.normal(key, x.shape, x.dtype))
    v = lax.fori_loop(0, num_steps, lambda _, v: normalize(transpose(normalize(jacobian(v)))), v)
    return jnp.sqrt(squared_norm(jacobian(v)))


def get_tolerance(x: Array, exponent: float = 0.7) -> float:
    """Return the relative tolerance of a solve: a power of the machine epsilon of `x`'s dtype."""
    return float(jnp.finfo(x.dtype).eps) ** exponent


def as_real(x: Array) -> Array:
    """Return a real `x` unchanged, and a complex `x` as its real and imaginary parts, stacked."""
    return jnp.concatenate([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def is_affine(operator: Operator, x: Array) -> bool:
    """Return whether the derivative of `operator` is independent of `x`. This only traces it."""
    derivative = jax.vmap(lambda point: jax.jvp(operator, (point,), (x,))[1], out_axes=None)
    try:
        jax.eval_shape(derivative, x[None])
    except NotImplementedError, ValueError:
        return False
    return True


def solve_linear_least_squares(operator: Operator, y: Array, z: Array, damping: Array) -> Solution:
    """Minimize `|A x - y|^2 + damping |x - z|^2` by LSMR, for a linear or affine `A`."""
    value, jacobian = jax.linearize(operator, z)
    structure = jax.eval_shape(lambda: z)
    matrix = lx.FunctionLinearOperator(lambda v: as_real(jacobian(v).ravel()), structure)
    update, converged = _solve_ridge(matrix, as_real((y - value).ravel()), damping)
    return Solution(z + update, converged)


@eqx.filter_custom_jvp
def _solve_ridge(
    matrix: lx.AbstractLinearOperator, target: Array, damping: Array
) -> tuple[Array, Array]:
    """Minimize `|matrix x - target|^2 + damping |x|^2`. Return `x` and whether LSMR converged."""
    structure = matrix.in_structure()
    stacked = lx.FunctionLinearOperator(lambda v: (matrix.mv(v), jnp.sqrt(damping) * v), structure)
    zeros = jnp.zeros_like(structure)
    solution = lx.linear_solve(stacked, (target, zeros), _create_lsmr(zeros), throw=False)
    return solution.value, solution.result == lx.RESULTS.successful


@_solve_ridge.def_jvp
def _differentiate_ridge(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    _, tangent = eqx.filter_jvp(_solve_normal_equations, primals, tangents)
    return _solve_ridge(*primals), (tangent, None)


def _solve_normal_equations(
    matrix: lx.AbstractLinearOperator, target: Array, damping: Array
) -> Array:
    """Return the minimizer of `_solve_ridge`, or NaN if conjugate gradients do not converge."""

    def solve(first: Operator, second: Operator, right_side: Array) -> Array:
        def system(v: Array) -> Array:
            return second(first(v)) + damping * v

        x, converged = solve_cg(system, right_side, get_tolerance(right_side))
        return x * jnp.where(converged, 1.0, jnp.nan)

    # The smaller of the two Gram matrices is the one that is invertible at `damping = 0`.
    transpose = matrix.transpose().mv
    if matrix.out_size() < matrix.in_size():
        return transpose(solve(transpose, matrix.mv, target))
    return solve(matrix.mv, transpose, transpose(target))


def solve_nonlinear_least_squares(
    operator: Operator, y: Array, z: Array, damping: Array, guess: Array
) -> Solution:
    """Minimize `|A(x) - y|^2 + damping |x - z|^2` near `guess`, by Levenberg-Marquardt."""
    value, jacobian = jax.linearize(operator, guess)
    # The solver's damping starts at 1, which should be small relative to the problem's curvature.
    curvature = damping + squared_norm(jacobian(jnp.ones_like(z))) / z.size
    weight = lax.stop_gradient(10 * lax.rsqrt(jnp.where(curvature > 0, curvature, 1)))

    def residuals(x: Array, _: None = None) -> tuple[Array, Array]:
        return weight * as_real((operator(x) - y).ravel()), weight * jnp.sqrt(damping) * (x - z)

    # One Gauss-Newton step from `z`, with the Jacobian at `guess`, stays in the basin of `guess`.
    step = solve_linear_least_squares(lambda x: value + jacobian(x - guess), y, z, damping).x
    is_better = optx.two_norm(residuals(step)) <= optx.two_norm(residuals(guess))
    start = lax.stop_gradient(jnp.where(is_better, step, guess))
    tolerance = get_tolerance(z, 0.45)
    solver = optx.LevenbergMarquardt(tolerance, tolerance, optx.rms_norm, _create_lsmr(z))
    gradient = jax.grad(lambda x: sum(map(squared_norm, residuals(x))) / 2)
    max_steps = _MAX_LEVENBERG_MARQUARDT_STEPS
    return run_solver(optx.least_squares, residuals, solver, start, gradient, max_steps)


def solve_proximal_point(function: Operator, z: Array, step_size: Array) -> Solution:
    """Minimize `function(x) + |x - z|^2 / (2 step_size)` by L-BFGS."""

    def cost(x: Array, _: None = None) -> Array:
        return step_size * function(x) + squared_norm(x - z) / 2

    solver = optx.LBFGS(get_tolerance(z), get_tolerance(z), optx.rms_norm)
    return run_solver(optx.minimise, cost, solver, z, jax.grad(cost))


def run_solver(
    solve: Callable[..., optx.Solution],
    function: Callable[[PyTree, None], PyTree],
    solver: optx.AbstractIterativeSolver,
    start: PyTree,
    optimality: Callable[[PyTree], PyTree],
    max_steps: int = MAX_SOLVER_STEPS,
) -> Solution:
    """Call Optimistix's `solve(function, solver, start)`, and return failure as a status.

    The derivative is implicit, from the function `optimality`, which is zero at the solution.
    """

    def find_root(_: Callable, start: PyTree) -> tuple[PyTree, Array]:
        # Optimistix mixes its integer counters with floats, which strict promotion rejects.
        with jax.numpy_dtype_promotion("standard"):
            solution = solve(function, solver, start, max_steps=max_steps, throw=False)
        return solution.value, jnp.asarray(solution.result == optx.RESULTS.successful, float)

    def solve_tangent(jacobian: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
        return lax.custom_linear_solve(jacobian, target, _solve_or_nan, _solve_or_nan)

    x, converged = lax.custom_root(optimality, start, find_root, solve_tangent, has_aux=True)
    return Solution(x, converged > 0)


def _solve_or_nan(system: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
    """Solve the square linear `system` on pytrees by LSMR. The result is NaN if that fails."""
    matrix = lx.FunctionLinearOperator(system, jax.eval_shape(lambda: target))
    solver = _create_lsmr(jax.tree.leaves(target)[0])
    solution = lx.linear_solve(matrix, target, solver, throw=False)
    converged = solution.result == lx.RESULTS.successful
    return jax.tree.map(lambda leaf: jnp.where(converged, leaf, jnp.nan), solution.value)


def _create_lsmr(x: Array) -> lx.LSMR:
    return lx.LSMR(get_tolerance(x), 0.0, max_steps=MAX_SOLVER_STEPS)


# `lineax.CG` cannot replace the functions below. Its breakdown threshold grows with the number of
# unknowns, so in float32 it returns NaN for a 256x256 image even at a condition number of 2. Both
# it and JAX's `cg` also trace the system and the preconditioner twice, so they compile more slowly.


def run_cg_steps(
    system: Operator, target: Array, num_steps: int, precondition: Operator = jnp.positive
) -> Array:
    """Take `num_steps` conjugate-gradient steps from zero. Derivatives pass through the steps."""
    start, scale = _init_cg(target)
    end = lax.fori_loop(0, num_steps, lambda _, state: _step_cg(system, precondition, state), start)
    return end.x / scale


def solve_cg(
    system: Operator,
    target: Array,
    relative_tolerance: ArrayLike,
    precondition: Operator = jnp.positive,
    max_steps: int = MAX_SOLVER_STEPS,
) -> Solution:
    """Solve `system(x) = target` until the residual is `relative_tolerance` times `|target|`.

    The derivative is that of the exact solution, solved to the same relative tolerance.
    """
    # `_step_cg` takes no step below the rounding error.
    threshold = lax.stop_gradient(jnp.maximum(relative_tolerance, get_tolerance(target))) ** 2

    def solve(system: Operator, right_side: Array) -> tuple[Array, Array]:
        start, scale = _init_cg(right_side)
        max_residual = threshold * squared_norm(start.residual)

        def should_continue(state: _CGState) -> Array:
            return (state.num_steps < max_steps) & (squared_norm(state.residual) > max_residual)

        step = functools.partial(_step_cg, system, precondition)
        end = lax.while_loop(should_continue, step, start)
        return end.x / scale, squared_norm(end.residual) - max_residual

    x, excess = lax.custom_linear_solve(system, target, solve, symmetric=True, has_aux=True)
    return Solution(x, excess <= 0)


class _CGState(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    gamma: Array  # The inner product of the previous residual with its preconditioned value.
    num_steps: Array | int


def _init_cg(target: Array) -> tuple[_CGState, Array]:
    """Return the initial state for `scale * target`, and `scale`."""
    # A scanner's units may be so large or small that their squares overflow or underflow float32.
    peak = lax.stop_gradient(abs(target).max())
    scale = (1 / jnp.where(peak > 0, peak, 1)).astype(target.dtype)
    gamma = jnp.ones((), target.real.dtype)
    return _CGState(0 * target, scale * target, 0 * target, gamma, 0), scale


def _step_cg(system: Operator, precondition: Operator, state: _CGState) -> _CGState:
    # Below this residual, a step would divide one rounding error by another.
    is_active = squared_norm(state.residual) > get_tolerance(state.gamma) ** 2

    def divide(numerator: Array, denominator: Array) -> Array:
        is_valid = is_active & (denominator > 0)
        ratio = jnp.where(is_valid, numerator / jnp.where(is_valid, denominator, 1), 0)
        return ratio.astype(state.x.dtype)

    preconditioned = precondition(state.residual)
    gamma = jnp.vdot(state.residual, preconditioned).real
    direction = preconditioned + divide(gamma, state.gamma) * state.direction
    product = system(direction)
    step_size = divide(gamma, jnp.vdot(direction, product).real)
    residual = state.residual - step_size * product
    return _CGState(
        state.x + step_size * direction, residual, direction, gamma, state.num_steps + 1
    )
