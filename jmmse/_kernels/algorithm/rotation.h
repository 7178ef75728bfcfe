// The pullback through a factor that is not regular, with the rotation Q held fixed: the transpose of
// `_rotated_tangent` in of_exchange.py. W = Γ Root has a column for each observation, then the prior's.
#pragma once

class RotatedPullback {
 public:
  JMMSE_INLINE RotatedPullback(const Pullback& back, Arena& arena)
      : n(back.n),
        m(back.m),
        rows(back.has_factor() ? n : 0),
        cols(m + (back.shape.has_factor_prior() ? back.shape.prior_cols : n)),
        orthogonalizer(rows, rows ? cols + n : 0, arena) {
    directions = arena.take(rows, cols);
    W_bar = arena.take(rows, cols);
    F_directions = arena.take(rows, n);
    product = arena.take(rows, n);
    S_bar = arena.take(rows, n);
    gain_bar = arena.take(rows ? m + n : 0, n);
    root_bar = arena.take(rows, cols - m);
    slack_bar = arena.take(rows, n);
    lengths = arena.take<Real>(rows);
  }

  // The whole pullback, and its results.
  JMMSE_INLINE void run(Group& group, Pullback& back, const Sensitivity& s, const DenseNoise& dense) {
    back.pull_back(s);
    bool rotates = back.has_factor() && any(!back.regular);
    if (rotates) add_rotated(group, back, s, dense);
    int added_rows = rotates && back.shape.has_factor_prior() ? n : 0;
    back.store(group, s, root_bar.block(0, added_rows), slack_bar.block(0, added_rows));
  }

 private:
  // Adds to the cotangents in `back`, and sets root_bar and slack_bar.
  JMMSE_OUTLINE void add_rotated(Group& group, Pullback& back, const Sensitivity& s, const DenseNoise& dense) {
    Matrix<Real> sd = s.sd;
    back.load_hermitian_cotangent(group, kPosteriorSlackBar, S_bar);
    auto finite_sd = [&](int i) INLINED { return keep(is_finite(sd(i)), sd(i)); };
    auto irregular = [&](auto value) INLINED { return keep(!back.regular, value); };
    Matrix<Scalar> prior_gain = s.gain.block(m, n);
    bool has_root = back.shape.has_factor_prior();

    // W-bar = F-bar Q, where Q is the adjoint of F's directions times W's.
    fill(directions.columns(0, has_root ? m : m + n),
         [&](int j, int i) INLINED { return conj(s.gain(i, j)) * finite_sd(i); });
    each_pair(n, dense.N.rows, [&](int j, int i) INLINED {
      directions(j, i) = sum(i, m, [&](int row) INLINED { return conj(s.gain(row, j)) * dense.N(row, i); });
    });
    if (has_root) multiply(n, n, s.root.cols, adjoint(prior_gain), s.root, into(directions.columns(m, s.root.cols)));
    fill(F_directions, back.F);
    orthogonalizer.normalize(F_directions, Orthogonalizer::kLongestFirst, lengths);
    orthogonalizer.normalize(directions, Orthogonalizer::kAsLastTime, lengths);
    multiply(n, n, n, back.F_bar, adjoint(F_directions), into(product));
    multiply(n, n, W_bar.cols, product, directions, into(W_bar));

    multiply(n, n, n, back.F_bar, adjoint(back.F), into(product));
    multiply(back.moving_rows(), n, n, s.gain, product,
             [&](int i, int j, Scalar value) INLINED { back.X_bar(i, j) = back.X_bar(i, j) - irregular(value); });
    multiply(m + n, n, n, s.gain, S_bar, into(gain_bar));
    each(0, m, [&](int i) INLINED {
      Real through_root = sum(0, n, [&](int j) INLINED { return real(s.gain(i, j) * W_bar(j, i)); }) / (2 * sd(i));
      Real through_slack = sum(0, n, [&](int j) INLINED { return real(gain_bar(i, j) * conj(s.gain(i, j))); });
      back.noise_bar(i) = back.noise_bar(i) + irregular(select(sd(i) > 0, through_root, through_slack));
    });
    multiply(n, n, root_bar.cols, prior_gain, W_bar.columns(m, root_bar.cols),
             [&](int i, int c, Scalar value) INLINED { root_bar(i, c) = irregular(value); });
    multiply(n, n, n, gain_bar.block(m, n), adjoint(prior_gain),
             [&](int i, int j, Scalar value) INLINED { slack_bar(i, j) = irregular(value); });
    if (back.R_bar.rows) add_to_dense_noise(back, s, dense);
    if (has_root) return;

    // Each entry of dΣ is shared between its two rows, mostly to the one of larger sd.
    fill(back.Sigma_bar, [&](int i, int j) INLINED {
      Real of_i = finite_sd(m + i), of_j = finite_sd(m + j), both = abs2(of_i) + abs2(of_j);
      Scalar through_root = (root_bar(i, j) * of_j + conj(root_bar(j, i)) * of_i) * (Real(0.5) / both);
      return back.Sigma_bar(i, j) + select(both > 0, through_root, slack_bar(i, j));
    });
  }

  // The noise's columns of W are K N, and dN = dR N⁻ᴴ / 2 moves N Nᴴ by dR.
  JMMSE_INLINE void add_to_dense_noise(Pullback& back, const Sensitivity& s, const DenseNoise& dense) {
    Matrix<Scalar> pulled = gain_bar.block(0, m);  // which is free again
    fill(pulled, adjoint(W_bar));
    dense.unwhiten(pulled);
    each(0, m, [&](int i) INLINED {
      loop(0, i + 1, [&](int j) INLINED {
        Scalar both = sum(
            0, n, [&](int c) INLINED { return s.gain(i, c) * conj(pulled(j, c)) + pulled(i, c) * conj(s.gain(j, c)); });
        back.R_bar(i, j) = back.R_bar(i, j) + keep(!back.regular, both * Real(0.25));
      });
    });
  }

  const int n, m, rows, cols;
  Orthogonalizer orthogonalizer;
  Matrix<Scalar> root_bar, slack_bar;  // for a prior factor L: the cotangents of Z L, and of its slack in innovations
  Matrix<Scalar> directions, F_directions, W_bar, S_bar, gain_bar, product;
  Matrix<Real> lengths;
};
