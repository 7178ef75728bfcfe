// Exchange the prior for the n most telling of the k = m + n rows, then solve by Cholesky.
// careful.py is the same method in JAX, and explains it.
#pragma once

constexpr Float kPriorRoundings = 16, kAgreementRoundings = 256, kMaxRoundingEffect = 0.25, kMaxFixedShare = 0.01;
constexpr Float kMaxLeaning = 4, kMaxSoftenedResidual = 16, kMaxUnitRatio = 100;

class Exchange {
 public:
  JMMSE_INLINE Exchange(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), k(m + n), in(shape, arena), prior(shape, arena) {
    tableau = arena.take(k + n, n);
    B = tableau.block(0, k);
    basis = tableau.block(k, n);
    A = arena.take(k, n);
    origin = {reinterpret_cast<Real*>(A.data), k, n, A.stride};  // done with before A is formed
    G = arena.take(n, n);
    root = arena.take(n, n);
    sd = arena.take<Real>(k);
    weight = arena.take<Real>(k);
    strength = arena.take<Real>(k);
    score = arena.take<Real>(k);
    step_of = arena.take<Real>(k);
    unit = arena.take<Real>(n);
    pivot_row = arena.take<Real>(n);
    pivot_sd = arena.take<Real>(n);
    scale = arena.take<Real>(n);
    spread = arena.take<Real>(n);
    row_origin = arena.take<Real>(n);
    ratio = arena.take(n);
    theta = arena.take(n);
    at_pivots = arena.take(n);
    z = arena.take(n);
    step = arena.take(n);
    residual = arena.take(k);
    implied = arena.take<Real>(m);
  }

  // Loads a group, and does all that does not depend on the data.
  JMMSE_OUTLINE void factor_model(Group& group) {
    in.load(group);
    bool may_repeat_prior =
        in.shape.prior_form != kDiagonal && any(!all_of(0, m, [&](int i) INLINED { return in.variance(i) != 0; }));
    each(0, m, [&](int i) INLINED { implied(i) = may_repeat_prior ? prior.variance_of_row(in, i) : Real(infinity()); });
    prior.run(in);
    fill(in.H, [&](int i, int j) INLINED { return keep(in.seen(i), in.H(i, j)); });
    each(0, k, [&](int i) INLINED { sd(i) = i < m ? square_root(in.variance(i)) : prior.sd(i - m); });
    softened = everywhere(false);
    do eliminate();
    while (in.shape.prior_form == kDense && has_exact && soften());

    each(0, k, [&](int i) INLINED { weight(i) = keep((step_of(i) < 0) & (sd(i) != 0), 1 / sd(i)); });
    each(0, n, [&](int j) INLINED { pivot_sd(j) = pick(pivot_row(j), 0, k, sd); });
    fill(A, [&](int i, int j) INLINED { return keep(weight(i) != 0, B(i, j) * pivot_sd(j) * weight(i)); });
    fill(G, [&](int i, int j) INLINED { return identity(i, j); });
    add_gram(k, n, A, G);
    cholesky(n, G, scale, 0);
    fill(root, [&](int i, int j) INLINED { return basis(i, j) * pivot_sd(j); });
    divide_by_adjoint(n, n, false, root, G, scale);
  }

  // Sets theta to the posterior mean and `residual` to each row's, whitened. Returns the misfit.
  JMMSE_OUTLINE Real estimate() {
    each(0, m, [&](int i) INLINED { in.y(i) = keep(in.seen(i), in.y(i)); });
    each(0, n, [&](int j) INLINED { theta(j) = in.mean(j); });
    // Start from the θ that fits the pivot rows, so that what follows works on small numbers.
    for (int round = 0; round < 2; ++round) {
      multiply_vector(0, m, 0, n, in.H, theta, [&](int i, Scalar value) INLINED { residual(i) = in.y(i) - value; });
      multiply_vector(
          0, n, 0, n, prior.Z, [&](int j) INLINED { return in.mean(j) - theta(j); },
          [&](int i, Scalar value) INLINED { residual(m + i) = value; });
      each(0, n, [&](int j) INLINED { at_pivots(j) = pick(pivot_row(j), 0, k, residual); });
      if (round == 0) move_theta(at_pivots);
    }
    multiply_vector(0, k, 0, n, B, at_pivots, [&](int i, Scalar value) INLINED { residual(i) = residual(i) - value; });
    consistent = has_exact ? exact_rows_agree() : everywhere(true);
    each(0, k, [&](int i) INLINED { residual(i) = keep(weight(i) != 0, residual(i) * weight(i)); });
    Real misfit = ridge(
        A, G, scale, [&](int j) INLINED { return j; }, [&](int) INLINED { return Real(1); }, residual, z, step, true);
    move_theta([&](int j) INLINED { return at_pivots(j) + z(j) * pivot_sd(j); });
    if (any(softened)) consistent = consistent & keeps_to_softened_rows();
    return misfit;
  }

  // Rounding, or the elimination, moves each row by about `wobble` across the posterior. On a pivot
  // row that tilts the basis; on any other it is false information. Also sets `spread`, and zeroes
  // the rows of `root` for coordinates that exact rows fix.
  JMMSE_INLINE Mask survives_rounding() {
    Matrix<Real> wobble = score, at_pivot = unit, unstable = row_origin;
    each(0, n,
         [&](int i) INLINED { spread(i) = square_root(sum(0, n, [&](int j) INLINED { return abs2(root(i, j)); })); });
    each(0, k, [&](int i) INLINED { wobble(i) = larger(elimination_error(i), row_size(i, spread) * kRoundoff); });
    each(0, n, [&](int j) INLINED { at_pivot(j) = pick(pivot_row(j), 0, k, wobble); });
    each(0, n, [&](int i) INLINED {
      auto through = [&](int j) INLINED { return magnitude(basis(i, j)) * at_pivot(j); };
      Real tilt = sum(0, n, [&](int j) INLINED { return keep(pivot_sd(j) > 0, through(j)); });
      Real exact_tilt = sum(0, n, [&](int j) INLINED { return keep(pivot_sd(j) == 0, through(j)); });
      Real allowed = spread(i) * kMaxRoundingEffect;
      Mask fixed = exact_tilt > allowed;
      loop(0, n, [&](int j) INLINED { root(i, j) = keep(!fixed, root(i, j)); });
      Mask negligible = (exact_tilt <= prior.spread(i) * kMaxFixedShare) & (tilt <= exact_tilt * kMaxFixedShare);
      unstable(i) = keep(!((fixed & negligible) | ((!fixed) & (tilt <= allowed))), Real(1));
    });
    return all_of(0, n, [&](int i) INLINED { return unstable(i) == 0; }) &
           (sum(0, k, [&](int i) INLINED { return abs2(wobble(i) * weight(i)); }) <=
            kMaxRoundingEffect * kMaxRoundingEffect);
  }

  const int n, m, k;
  Inputs in;
  Innovations prior;
  Matrix<Scalar> B, basis, A, G, root, theta, residual;  // the pivot rows of B are left as debris
  Matrix<Real> sd, weight, pivot_sd, scale, spread;
  Matrix<Real> pivot_row, step_of;  // each the other's inverse; step_of is -1 off the pivots
  Real log_det;                     // of the pivot rows
  Mask determined, consistent;

 private:
  template <class F>
  JMMSE_INLINE void move_theta(F coordinates) {
    multiply_vector(0, n, 0, n, basis, coordinates, [&](int i, Scalar value) INLINED { theta(i) = theta(i) + value; });
  }

  JMMSE_INLINE Matrix<Scalar> original_row(int i) const { return i < m ? in.H.block(i, 1) : prior.Z.block(i - m, 1); }

  // Σ |X_ij| size(j).
  template <class F>
  JMMSE_INLINE Real row_size(int i, F size) const {
    Matrix<Scalar> row = original_row(i);
    return sum(0, n, [&](int j) INLINED { return magnitude(row(0, j)) * size(j); });
  }

  // The length of row i of X Θ - B, over about one posterior sd of each column.
  JMMSE_INLINE Real elimination_error(int i) const {
    Matrix<Scalar> row = original_row(i);
    Real total = 0;
    loop(0, tiles(n, kStrip), [&](int strip) INLINED {
      tile<1, kStrip>(0, strip * kStrip, 1, n, 0, n, row, basis, [&](int, int j, Scalar value) INLINED {
        Scalar expected = select(step_of(i) < 0, B(i, j), Scalar(keep(step_of(i) == Real(j), Real(1))));
        total = total + abs2((value - expected) * (pivot_sd(j) * scale(j)));
      });
    });
    return square_root(total);
  }

  // Where the answer leans on the zero variances of a dense prior, gives them the size that rounding
  // could have hidden. Returns whether any lane has to eliminate again. See `_leans` in careful.py.
  JMMSE_INLINE bool soften() {
    if (any(softened)) return false;
    Matrix<Real> hidden = unit;
    each(0, n, [&](int j) INLINED {
      pivot_sd(j) = pick(pivot_row(j), 0, k, sd);
      hidden(j) = keep(pivot_sd(j) == 0,
                       pick(pivot_row(j), 0, k, [&](int i) INLINED { return i < m ? Real(0) : prior.play(i - m); }));
    });
    softened = !all_of(0, n, [&](int i) INLINED {
      auto through_basis = [&](Matrix<Real> a) INLINED {
        return sum(0, n, [&](int j) INLINED { return magnitude(basis(i, j)) * a(j); });
      };
      return !(through_basis(hidden) > larger(kMaxLeaning * prior.play(i), kMaxFixedShare * through_basis(pivot_sd)));
    });
    each(0, n, [&](int j) INLINED { sd(m + j) = select(softened & (sd(m + j) == 0), prior.play(j), sd(m + j)); });
    return any(softened);
  }

  JMMSE_INLINE Mask keeps_to_softened_rows() const {
    return (!softened) | all_of(0, n, [&](int i) INLINED {
             Scalar moved = sum(0, n, [&](int j) INLINED { return prior.Z(i, j) * (in.mean(j) - theta(j)); });
             Real rounding = row_size(m + i, [&](int j) INLINED { return magnitude(theta(j)); }) *
                             (kAgreementRoundings * kRoundoff);
             return (prior.sd(i) != 0) | (magnitude(moved) <= kMaxSoftenedResidual * prior.play(i) + rounding);
           });
  }

  JMMSE_INLINE Mask exact_rows_agree() {
    Matrix<Real> play = score, at_pivot = unit;
    each(0, k, [&](int i) INLINED {
      play(i) = row_size(i, [&](int j) INLINED { return magnitude(theta(j)) + magnitude(in.mean(j)); }) *
                    (kAgreementRoundings * kRoundoff) +
                (i < m ? Real(0) : 4 * prior.play(i - m));
    });
    each(0, n, [&](int j) INLINED { at_pivot(j) = pick(pivot_row(j), 0, k, play); });
    return all_of(0, k, [&](int i) INLINED {
      Real allowed = play(i) + sum(0, n, [&](int j) INLINED { return magnitude(B(i, j)) * at_pivot(j); });
      return (sd(i) > 0) | (step_of(i) >= 0) | (magnitude(residual(i)) <= allowed);
    });
  }

  // Gauss-Jordan on the columns of the rows stacked over the basis. Step j fills column j.
  JMMSE_INLINE void eliminate() {
    start_elimination();
    LogProduct pivots;
    determined = everywhere(true);
    for (int j = 0; j < n; ++j) {
      Choice p = choose_row(j);
      pick_row(p.index, B, ratio);
      Real q = choose(j, n, [&](int c) INLINED { return magnitude(ratio(c)) * unit(c); }).index;
      Scalar pivot = pick(q, j, n, ratio), displaced = ratio(j), inverse = reciprocal(pivot);
      Real displaced_unit = unit(j);
      determined = determined & (p.score > 0);
      pivots.multiply(modulus(pivot));
      each(0, n, [&](int c) INLINED {
        ratio(c) = divide(select(q == Real(c), displaced, ratio(c)), pivot);
        unit(c) = select(q == Real(c), displaced_unit, unit(c));
        if (c == j) pivot_row(j) = p.index;
      });
      if (has_exact) track_origin(j, p.index, q, inverse);
      in_strips(k + n, [&](int top, auto rows) INLINED { clear_column<decltype(rows)::value>(top, j, q, inverse); });
      each(0, k, [&](int i) INLINED {
        step_of(i) = select(p.index == Real(i), Real(j), step_of(i));
        strength(i) = keep(step_of(i) < 0, strength(i));
      });
    }
    log_det = pivots.log();
  }

  // Swaps columns j and q of some rows, and takes multiples of that column from the others.
  template <int Rows>
  JMMSE_INLINE void clear_column(int top, int j, Real q, Scalar inverse) {
    Matrix<Scalar> T = tableau.block(top, Rows);
    Scalar old[Rows], entry[Rows];
    unrolled<Rows>([&](int i) INLINED { entry[i] = old[i] = T(i, j); });
    loop(j + 1, n, [&](int c) INLINED {
      Mask swapped = q == Real(c);
      unrolled<Rows>([&](int i) INLINED { entry[i] = select(swapped, T(i, c), entry[i]); });
    });
    loop(0, n, [&](int c) INLINED {
      Mask swapped = q == Real(c);
      Scalar multiple = ratio(c);
      unrolled<Rows>([&](int i) INLINED { T(i, c) = select(swapped, old[i], T(i, c)) - entry[i] * multiple; });
    });
    unrolled<Rows>([&](int i) INLINED { T(i, j) = entry[i] * inverse; });
  }

  JMMSE_INLINE void start_elimination() {
    fill(B.block(0, m), in.H);
    fill(B.block(m, n), prior.Z);
    fill(basis, [&](int i, int j) INLINED { return identity(i, j); });
    // Columns are compared in units of the prior's spread, capped.
    Matrix<Real> reach = row_origin;
    each(0, n, [&](int j) INLINED { reach(j) = largest(0, m, [&](int i) INLINED { return magnitude(in.H(i, j)); }); });
    auto effect = [&](int j) INLINED { return reach(j) * prior.spread(j); };
    Real cap = infinity();
    loop(0, n, [&](int j) INLINED { cap = select((effect(j) > 0) & (effect(j) < cap), effect(j), cap); });
    cap = cap * kMaxUnitRatio;
    each(0, n, [&](int j) INLINED {
      Mask bounded = is_finite(prior.spread(j)) & (prior.spread(j) > 0);
      Real own = select(bounded, prior.spread(j), 1 / select(reach(j) > 0, reach(j), 1));
      unit(j) = select(effect(j) > cap, cap / reach(j), own);
    });
    each(0, k, [&](int i) INLINED {
      strength(i) = 1 / sd(i);
      step_of(i) = -1;
    });
    has_exact = any(!all_of(0, k, [&](int i) INLINED { return sd(i) != 0; }));
    if (!has_exact) return;
    // Of exact rows the prior's go first, then those nearest to one coordinate.
    each(0, k, [&](int i) INLINED {
      Real size = sum(0, n, [&](int j) INLINED { return magnitude(B(i, j)) * unit(j); });
      Real rank = i < m ? keep(softened | !prior.is_certain(in, i, implied(i)), Real(1)) : Real(1 / kRoundoff);
      strength(i) = select(sd(i) == 0, ratio_or_zero(rank, size), strength(i));
      loop(0, n, [&](int j) INLINED { origin(i, j) = magnitude(B(i, j)) * (i < m ? Float(1) : kPriorRoundings); });
    });
  }

  // The row with the largest whitened entry in the columns from j on. Exact rows go first.
  JMMSE_INLINE Choice choose_row(int j) {
    each(0, has_exact ? k : 0, [&](int i) INLINED {
      loop(j, n, [&](int c) INLINED {
        B(i, c) = keep((sd(i) != 0) | (magnitude(B(i, c)) > origin(i, c) * (kRankRoundings * kRoundoff)), B(i, c));
      });
    });
    in_strips(k, [&](int top, auto rows) INLINED {
      constexpr int kRows = decltype(rows)::value;
      Real size[kRows] = {};
      loop(j, n, [&](int c) INLINED {
        unrolled<kRows>([&](int i) INLINED { size[i] = larger(magnitude(B(top + i, c)) * unit(c), size[i]); });
      });
      unrolled<kRows>([&](int i) INLINED { score(top + i) = size[i] * strength(top + i); });
    });
    Choice best = choose(0, k, score);
    if (!has_exact) return best;
    Choice exact = choose(0, k, [&](int i) INLINED { return keep(sd(i) == 0, score(i)); });
    return {select(exact.score > 0, exact.index, best.index), best.score};
  }

  // origin is the size of the numbers that an entry came from, and so sets its rounding error.
  JMMSE_INLINE void track_origin(int j, Real p, Real q, Scalar inverse) {
    each(j + 1, n, [&](int c) INLINED {
      row_origin(c) = pick(p, 0, k, [&](int i) INLINED { return select(q == Real(c), origin(i, j), origin(i, c)); });
    });
    each(0, k, [&](int i) INLINED {
      Real own = pick(q, j, n, [&](int c) INLINED { return origin(i, c); });
      Real multiple = magnitude(pick(q, j, n, [&](int c) INLINED { return B(i, c); }) * inverse);
      loop(j + 1, n, [&](int c) INLINED {
        Real inherited = larger(own * magnitude(ratio(c)), multiple * row_origin(c));
        origin(i, c) = larger(select(q == Real(c), origin(i, j), origin(i, c)), inherited);
      });
    });
  }

  Matrix<Scalar> tableau, ratio, at_pivots, z, step;
  Matrix<Real> origin, row_origin, strength, score, unit;
  Matrix<Real> implied;  // the prior variance of each observation
  Mask softened;
  bool has_exact;  // in any lane; it only spares work
};
