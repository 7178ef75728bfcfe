"""Seeded searches over designs, scales, masks and types, against 150 digits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_array_less
from reference import Model, draw, errors, narrow, outputs, precise, random_cov

SIZE, N, M = 4, 4, 6


@st.composite
def problems(draw_from, extreme):
    """`extreme` problems may have no answer in their precision. The others always have one."""
    rng = np.random.default_rng(draw_from(st.integers(0, 2**16)))
    real = draw_from(st.sampled_from([np.float32, np.float64]))
    complex_ = draw_from(st.booleans())
    design = draw_from(st.sampled_from(["random", "powers", "sparse", "twins"] if extreme else ["random"]))
    prior = draw_from(st.sampled_from(["dense", "diagonal", "partly flat"]))
    vagueness, precision = draw_from(st.integers(0, 9 if extreme else 6)), draw_from(st.integers(0, 3))

    H = draw(rng, SIZE, M, N, complex_=complex_)
    if design == "powers":
        H = (10 ** rng.uniform(0, 2, (SIZE, 1, 1)) + H[..., :1]) ** np.arange(N)
    elif design == "sparse":
        H *= rng.random(H.shape) < 0.5
    elif design == "twins":
        H[..., 1] = H[..., 0] + 10 ** rng.uniform(-9, 0, (SIZE, 1)) * H[..., 1]
    spread = 10 ** rng.uniform(-1, vagueness, (SIZE, N, 1))
    P = random_cov(rng, SIZE, N, complex_=complex_) * (1 if prior == "dense" else np.eye(N)) * (spread * spread.mT)
    if prior == "partly flat":
        P[:, [0, 1], [0, 1]] = np.inf
    r = 10 ** rng.uniform(-2 * precision, 1, (SIZE, M))
    if design != "sparse" and draw_from(st.booleans()):
        r[:, 0] = 0
    theta = draw(rng, SIZE, N, 1, complex_=complex_) / np.maximum(abs(H).max(-2)[..., None], 1)
    y = (H @ theta)[..., 0] + np.sqrt(r) * draw(rng, SIZE, M, complex_=complex_)
    mask = (rng.random((SIZE, M)) < draw_from(st.sampled_from([1, 0.6, 0.1]))) | (np.arange(M) < 2)
    return narrow(Model(0 * theta[..., 0], P, H, y, r), real), mask


def solve(model, mask, implementation="native"):
    return model._replace(y=np.where(mask, model.y, np.nan)).posterior(
        mask=mask, check=False, implementation=implementation
    )


def truth(model, mask):
    return precise(model._replace(r=np.where(mask, model.r, np.inf)))


def tolerance(model):
    """Rows as precise as 1e-3 of their signal cost three digits, and random designs two more."""
    return 2e5 * np.finfo(model.r.dtype).eps


def assert_right_or_refused(solver, examples):
    """Refusing is no way to pass: most of these problems have an answer."""
    accepted = []

    @settings(max_examples=examples)
    @given(problems(extreme=True))
    def search(case):
        model, (post, info) = solver(*case)
        ok = np.asarray(info.ok)
        assert np.isnan(np.asarray(post.mean)[~ok]).all() and (np.asarray(post.var)[ok] >= 0).all()
        assert_array_less(errors((post, info), truth(model, case[1]))[:, ok], 0.5)
        accepted.append(ok)

    search()
    assert np.mean(accepted) > 0.8


def test_an_answer_is_right_or_not_ok():
    assert_right_or_refused(lambda model, mask: (model, solve(model, mask)), 120)


@settings(max_examples=60)
@given(problems(extreme=False))
def test_a_solvable_problem_is_solved(case):
    result = solve(*case)
    assert_array_equal(result[1].status, 0)
    assert_array_less(errors(result, truth(*case)), tolerance(case[0]))


@settings(max_examples=60)
@given(problems(extreme=False), st.permutations(range(M)))
def test_the_order_of_rows_does_not_matter(case, order):
    model, mask = case
    shuffled = model._replace(H=model.H[:, order], y=model.y[:, order], r=model.r[:, order])
    answer = tuple(map(np.asarray, outputs(solve(model, mask))))
    assert_array_less(errors(solve(shuffled, mask[:, order]), answer), tolerance(model))


@settings(max_examples=60)
@given(problems(extreme=False), st.integers(0, 2**16))
def test_units_do_not_matter(case, seed):
    """θ becomes a θ and y becomes b y, by powers of 2 so that the inputs are not rounded."""
    (model, mask), rng = case, np.random.default_rng(seed)
    a, b = (np.ldexp(np.ones(k, model.r.dtype), rng.integers(-20, 20, k)) for k in (N, M))
    flat = np.isinf(np.diagonal(model.P, 0, -2, -1))
    P = np.where(np.isinf(model.P), np.inf, np.nan_to_num(model.P, posinf=0) * a * a[:, None]).astype(model.P.dtype)
    scaled = Model(model.mean * a, P, model.H * b[:, None] / a, model.y * b, model.r * b**2)
    mean, cov, log_evidence = map(np.asarray, outputs(solve(model, mask)))
    log_jacobian = (flat @ np.log(a) - mask @ np.log(b)) * (2 if np.iscomplexobj(mean) else 1)
    answer = mean * a, cov * a * a[:, None], log_evidence + log_jacobian
    assert_array_less(errors(solve(scaled, mask), answer), tolerance(model))


@pytest.mark.slow
def test_xla_is_right_or_not_ok_too():
    def solver(model, mask):
        model = narrow(model, np.float32)
        model = Model(*(a.astype(np.complex64) for a in model[:4]), model.r)  # one type, so one compilation
        return model, solve(model, mask, "xla")

    assert_right_or_refused(solver, 20)
