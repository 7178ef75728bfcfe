"""Derivatives of the filter and the smoother, against JAX's own of the joint Gaussian of all states."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, narrow
from series_reference import Series, random_series

from jmmse import Diagonal, Factor, Gaussian, Isotropic, kalman_filter, kalman_smoother

slow = pytest.mark.slow


def ours(series, run=kalman_smoother, **options):
    states, info = series.run(run, **options)
    return states.mean, states.cov, info.log_evidence, info.chi2


def assert_close(got, want, tolerance=1e-7):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_allclose(a, b, atol=tolerance * max(1, abs(b).max()))


def with_zeros(series):
    """A known start, a row that is always exact, and a process noise of rank 1."""
    shock, noisy = series.drift[..., None], np.diag([0.0, 1.0])
    return series._replace(P=np.diag([0.0, 1, 1]), R=noisy @ series.R @ noisy, Q=shock @ shock.conj().mT)


def two_sensors(series):
    """At first the second row sees no more of the flat start than the first does, but any change in H would."""
    series.H[0], series.seen[0] = [[1, 0, 0], [2, 0, 0]], True
    return series._replace(flat=(0, 1))


CASES = {
    "regular": lambda s: s,
    "singular": with_zeros,
    "flat": two_sensors,
    "flat and exact": lambda s: two_sensors(with_zeros(s)),
}


@pytest.mark.parametrize(
    "case, complex_",
    [
        ("regular", False),
        ("flat and exact", False),
        pytest.param("singular", True, marks=slow),
        pytest.param("flat", True, marks=slow),
    ],
)
def test_the_kernels_gradient_in_every_input(case, complex_):
    series = CASES[case](random_series(np.random.default_rng(0), 18, 3, 2, complex_))

    def gradient(function):
        def loss(inputs):
            *_, evidence, chi2 = function(series._replace(**inputs))
            return evidence + 0.3 * chi2

        return jax.jit(jax.grad(loss))

    inputs = jax.tree.map(lambda a: a + 0j if complex_ else a, series.numbers)
    want, in_kernel = gradient(Series.smoothed)(inputs), gradient(lambda s: ours(s, kalman_filter))
    # The one loop is over the pivots of a dense process noise. Plain JAX would add those over the steps.
    assert in_kernel.lower(inputs).as_text().count("stablehlo.while") == 1
    assert_close(in_kernel(inputs), want)
    if case == "regular":
        assert_close(in_kernel(narrow(inputs, np.float32)), want, 2e-4)


@slow
@pytest.mark.parametrize("case, complex_", [("regular", True), ("singular", False), ("flat and exact", False)])
def test_the_smoother_in_both_modes(case, complex_):
    rng = np.random.default_rng(1)
    series = CASES[case](random_series(rng, 5, 3, 2, complex_))
    inputs = jax.tree.map(lambda a: a + 0j if complex_ else a, series.numbers)
    direction = jax.tree.map(lambda a: draw(rng, *a.shape, complex_=complex_), inputs)

    def derivatives(function):
        def of_inputs(inputs):
            return function(series._replace(**inputs))

        loss = jax.grad(lambda inputs: sum(jnp.sin(a.real + 2 * a.imag).sum() for a in of_inputs(inputs)))
        return jax.jit(lambda inputs: (jax.jvp(of_inputs, (inputs,), (direction,))[1], loss(inputs)))(inputs)

    assert_close(derivatives(ours), derivatives(Series.smoothed))


@pytest.mark.parametrize("shared_noise", [True, False], ids=["constant noise", "noise for each step"])
@pytest.mark.parametrize("run", [kalman_filter, kalman_smoother])
def test_the_states_of_series_that_share_a_model(run, shared_noise):
    """The cotangent of a shared covariance counts once, and that of a constant dense noise is summed over the steps."""
    rng = np.random.default_rng(5)
    one = random_series(rng, 18, 2, 3)
    y, R = rng.normal(size=(4, 18, 3)), one.R[0] if shared_noise else one.R
    y[0, 3] = np.nan

    @jax.jit
    def loss(p):
        states, info = run(Gaussian(one.mean, one.P), p["H"], y, noise=p["R"], transition=p["A"], process_noise=p["q"])
        return (
            (states.mean[1:] ** 2).sum()
            + states.var[1:].sum()
            + states[1, 5].affine(one.H[0]).var[0]
            + info.log_evidence[1:].sum()
        )

    p, direction = dict(H=one.H[0], R=R, A=one.A[0], q=0.7), dict(H=one.H[1], R=one.R[1], A=one.A[1], q=1.0)
    gradient = jax.jit(jax.grad(loss))(p)
    for name, step in direction.items():
        ahead, behind = (loss(p | {name: p[name] + h * step}) for h in (1e-6, -1e-6))
        assert_allclose((gradient[name] * step).sum(), (ahead - behind) / 2e-6, rtol=1e-5)


def arima(p, y):
    A, F = jnp.array([[1, 1, 0], [0, p[0], 1], [0, 0, 0]]), jnp.array([[0], [p[2]], [p[2] * p[1]]])
    H, P, steps = np.array([[1.0, 1, 0]]), np.diag([0.0, 1, 1]), len(y)
    each_step = [jnp.broadcast_to(a, (steps, *a.shape)) for a in (H, np.zeros((1, 1)), A, F @ F.T, np.zeros(3))]
    series = Series(np.zeros(3), P, each_step[0], y, *each_step[1:], np.arange(steps)[:, None] != 3, (0,))
    return series, dict(noise=0.0, transition=A, process_noise=Factor(F))


@slow
def test_the_hessian_of_an_arima_likelihood():
    y, p = np.random.default_rng(2).normal(size=(8, 1)).cumsum(0), np.array([0.6, 0.4, 0.8])

    def evidence(p):
        series, options = arima(p, y)
        return ours(series, kalman_filter, **options)[2]

    assert_close(jax.jit(jax.hessian(evidence))(p), jax.jit(jax.hessian(lambda p: arima(p, y)[0].smoothed()[2]))(p))


@pytest.mark.slow
def test_a_filtered_state_through_its_factor():
    """A forecast reads the factor, which is singular here."""
    y, p, row = np.random.default_rng(3).normal(size=(8, 1)).cumsum(0), np.array([0.6, 0.4, 0.8]), np.ones((1, 3))

    def forecast(p):
        series, options = arima(p, y)
        state = series.run(kalman_filter, **options)[0][4].affine(row)
        return state.mean[0] + state.var[0]

    def reference(p):
        mean, cov, *_ = arima(p, y)[0].until(4).smoothed()
        return mean[4].sum() + cov[4].sum()

    assert_close(jax.jit(jax.grad(forecast))(p), jax.jit(jax.grad(reference))(p))


@slow
@pytest.mark.parametrize("start", [np.inf, 1e12])
def test_the_first_states_after_a_vague_start(start):
    y, model = jnp.array([[3.0], [5.0]]), dict(transition=[[1.0, 1.0], [0.0, 1.0]], process_noise=0.0)

    def variances(r, run):
        return run(Gaussian(np.zeros(2), start), [[1.0, 0.0]], y, noise=r, **model)[0].var

    assert_allclose(jax.jacfwd(variances)(1e-3, kalman_smoother), [[1, 2], [1, 2]], rtol=1e-6)
    assert_allclose(jax.jacfwd(variances)(1e-3, kalman_filter)[:, 0], [1, 1], rtol=1e-6)


@slow
def test_forward_mode_in_a_vague_start_that_is_partly_unseen_or_singular():
    """Two constants, of which the sum is read. Its variance is the sum of P, and the evidence falls by half its log."""
    constants, y = dict(transition=np.eye(2), process_noise=0.0), np.ones((3, 1))

    @jax.jit
    @jax.jacfwd
    def slopes(P, r):
        return kalman_filter(Gaussian(np.zeros(2), P), [[1.0, 1.0]], y, noise=r, **constants)[1].log_evidence

    for P, r in (1e10 * np.eye(2), 1e-8), (1e6 * np.outer([2.0**-30, 1], [2.0**-30, 1]), 1e-4):
        assert_allclose(slopes(P, r), -0.5 / P.sum(), rtol=1e-4)


@pytest.mark.parametrize(
    "implementation, shares_mask", [("native", False), ("native", True), pytest.param("xla", True, marks=slow)]
)
def test_a_failed_series_spoils_no_shared_gradient(implementation, shares_mask):
    rng = np.random.default_rng(4)
    y, mask = rng.normal(size=(20, 18, 1)), rng.random((1 if shares_mask else 20, 18, 1)) < 0.8
    y[3], weights = np.nan, np.arange(20) != 3
    parameters = dict(A=np.array([[0.9, 0.2], [0, 0.5]]), q=np.array([0.1, 0.3]), r=rng.uniform(1, 2, (18,)))

    @jax.jit
    @jax.grad
    def gradient(p, y, weights):
        model = dict(noise=Isotropic(p["r"]), transition=p["A"], process_noise=Diagonal(p["q"]), mask=mask)
        _, info = kalman_filter(Gaussian(np.zeros(2), 1.0), [[1.0, 0]], y, implementation=implementation, **model)
        return jnp.where(weights, info.log_evidence, 0).sum()

    chex.assert_trees_all_close(gradient(parameters, y, weights), gradient(parameters, np.nan_to_num(y), weights))
    assert np.isnan(gradient(parameters, y, weights | True)["q"]).all()
    each = jax.vmap(gradient, (None, None, 0))(parameters, y, np.eye(20, dtype=bool)[weights])
    chex.assert_trees_all_close(jax.tree.map(lambda a: a.sum(0), each), gradient(parameters, y, weights))


def test_float32_keeps_the_gradient_in_a_vague_prior():
    """The evidence of a vague start falls by a half for each e-fold of each variance."""
    y = np.random.default_rng(5).normal(size=(30, 1)).astype(np.float32)
    model = dict(noise=1.0, transition=np.float32([[1, 1], [0, 1]]), process_noise=0.1)

    def evidence(log_variance):
        prior = Gaussian(np.zeros(2, np.float32), jnp.exp(log_variance))
        return kalman_filter(prior, np.float32([[1, 0]]), y, **model)[1].log_evidence

    assert_allclose(jax.vmap(jax.grad(evidence))(np.log(np.float32([1e4, 1e6, 1e8]))), -1, atol=2e-3)


@pytest.mark.parametrize("mode", [jax.grad, pytest.param(jax.jacfwd, marks=slow)])
@pytest.mark.parametrize("run", [kalman_filter, kalman_smoother])
def test_the_gradient_of_states_in_a_very_vague_prior(run, mode):
    """A line is read once a step. Until the second reading its slope has the prior's variance, and then forgets it."""
    y, model = np.array([[3.0], [5.0], [6.0], [9.0]]), dict(transition=[[1, 0.7], [0, 0.9]], process_noise=0.1)

    def loss(log_variances):
        states, _ = run(Gaussian(np.zeros(2), Diagonal(jnp.exp(log_variances))), [[1.3, 0.0]], y, noise=0.6, **model)
        return jnp.log(states.var).sum() + states.mean.sum()

    slopes = jax.jit(jax.vmap(mode(loss)))(np.log([[1e12, 1e13], [1e18, 1e16], [1e20, 1e20]]))
    assert_allclose(slopes, [[0, run is kalman_filter]] * 3, atol=1e-4)


@pytest.mark.parametrize("smooth", [True, pytest.param(False, marks=pytest.mark.slow)])
@slow
def test_the_gradient_in_a_prior_that_is_flat_along_a_slant(implementation, smooth):
    """That prior is a flat start that one masked step has moved on."""
    s = random_series(np.random.default_rng(3), 7, 3, 1, flat=(0, 2))
    s.seen[:] = np.arange(7)[:, None] > 0
    steps = slice(-6 if smooth else -1, None)

    def loss(mean, cov, log_evidence, *_):
        return jnp.sin(mean[steps]).sum() + jnp.sin(cov[steps]).sum() + log_evidence

    def moved_on(A):
        prior = Gaussian(s.mean, s.P + np.diag([np.inf, 0, np.inf])).affine(A, s.drift[0], noise=s.Q[0])
        model = dict(noise=s.R[1:], transition=s.A[1:], process_noise=s.Q[1:], drift=s.drift[1:])
        run = kalman_smoother if smooth else kalman_filter
        states, info = run(prior, s.H[1:], s.y[1:], implementation=implementation, **model)
        return loss(states.mean, states.cov, info.log_evidence)

    want = jax.jit(jax.grad(lambda A: loss(*s._replace(A=jnp.asarray(s.A).at[0].set(A)).smoothed())))(s.A[0])
    assert_close(jax.jit(jax.grad(moved_on))(s.A[0]), want)


@pytest.mark.slow
def test_the_gradient_across_a_cut_where_the_state_is_still_flat():
    y, H, flat = np.array([[3.0], [5.0], [8.0], [9.0]]), [[1.0, 0.5]], Gaussian([0.0, 0.0], np.inf)

    def log_evidence(r, phi, cut):
        A = jnp.array([[1, 1], [0, phi]])
        early, first = kalman_filter(flat, H, y[:cut], noise=r, transition=A, process_noise=r * r)
        if cut == len(y):
            return first.log_evidence
        _, second = kalman_filter(
            early[-1].affine(A, noise=r * r), H, y[cut:], noise=r, transition=A, process_noise=r * r
        )
        return first.log_evidence + second.log_evidence

    whole, while_flat, later = (
        jax.jit(jax.grad(log_evidence, (0, 1)), static_argnums=2)(0.7, 0.9, k) for k in (4, 1, 2)
    )
    assert_close((later, while_flat[0]), (whole, whole[0]))
    assert np.isnan(while_flat[1])


@slow
def test_plain_jax_gives_no_derivative_where_the_smoother_has_cancelled():
    """After a long gap, the next two readings shrink a curved trend's variance 1e15 times."""
    steps = np.arange(3030)[:, None]

    def log_variance(q, t, implementation):
        model = dict(noise=1.0, transition=np.eye(3) + np.eye(3, k=1), process_noise=q, implementation=implementation)
        seen = (steps < 10) | (steps >= 3010)
        states, _ = kalman_smoother(Gaussian(np.zeros(3), 1.0), np.eye(1, 3), np.sin(steps), mask=seen, **model)
        return jnp.log(states.var[t, 0])

    def slopes(mode, implementation):
        slope = jax.jit(mode(log_variance), static_argnums=2)
        return [slope(0.5, t, implementation) for t in (3009, 3020)]

    at_the_gap, later = slopes(jax.grad, "native")
    assert 0 < at_the_gap < 2
    for mode in jax.jacfwd, jax.grad:
        assert_allclose(slopes(mode, "xla"), [np.nan, later], rtol=1e-4)


@slow
def test_forward_mode_where_precise_readings_settle_one_shock():
    """The smoother shrinks the variance along that shock 1e10 times. Reverse mode, in the kernel, subtracts nothing."""
    rng = np.random.default_rng(6)
    H, A, y, shock = rng.normal(size=(3, 3)), rng.normal(size=(3, 3)), np.zeros((5, 3)), rng.normal(size=(3, 1))

    def log_variances(log_noise):
        model = dict(noise=jnp.exp(log_noise), transition=A, process_noise=Factor(shock))
        states, _ = kalman_smoother(Gaussian(np.zeros(3), 1.0), H, y, mask=np.indices(y.shape)[0] != 2, **model)
        return jnp.log(states.var[2])

    forward, reverse = (jax.jit(mode(log_variances))(np.log(1e-10)) for mode in (jax.jacfwd, jax.jacrev))
    assert_allclose(forward, reverse, atol=1e-3)
    assert_allclose(reverse, 1, atol=1e-3)


@slow
def test_forward_mode_in_a_smoothed_arima_whose_known_state_keeps_a_residue():
    rng = np.random.default_rng(0)
    y, seen = rng.normal(size=(40, 24, 1)).cumsum(1), rng.random((40, 24, 1)) < 0.8

    def total_of_means(parameters):
        ar, ma, sd = parameters
        A, shock = jnp.array([[1, 1, 0], [0, ar, 1], [0, 0, 0]]), jnp.array([[0], [sd], [sd * ma]])
        prior, model = Gaussian(np.zeros(3), Diagonal([np.inf, 1, 1])), dict(transition=A, process_noise=Factor(shock))
        return kalman_smoother(prior, [[1.0, 1, 0]], y, noise=0.0, mask=seen, **model)[0].mean.sum()

    forward, reverse = (jax.jit(mode(total_of_means))(np.array([0.8, 0.5, 0.7])) for mode in (jax.jacfwd, jax.grad))
    assert_allclose(forward, reverse, atol=1e-7)


@pytest.mark.parametrize("shape, dtype", [((3, 1), float), ((20, 3, 5), float), ((2, 1, 3, 2), complex)])
def test_the_gradient_in_a_factor_of_the_process_noise_is_that_through_its_matrix(shape, dtype):
    """The kernel finds the two differently. The last of a factor's steps is never used."""
    rng = np.random.default_rng(0)
    F, A, H, y = (draw(rng, *each, complex_=dtype is complex) for each in (shape, (3, 3), (2, 3), (2, 20, 2)))

    def loss(form, F):
        model = dict(noise=1.0, transition=A / 3, process_noise=form(F))
        states, info = kalman_smoother(Gaussian(np.zeros(3), 1.0), H, y, **model)
        return info.log_evidence.sum() + jnp.sin(states.mean.real + states.var).sum()

    gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
    expected = gradient(lambda F: F @ F.conj().mT, F.copy())  # JAX may still be reading it when F changes
    if len(shape) == 3:
        F[-1] = np.nan
    assert_allclose(gradient(Factor, F), expected, atol=1e-8)
