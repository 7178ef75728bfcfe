// What only flat columns need. rotation.h says what their weights are, and flat.py is the twin.
#pragma once

constexpr Float kRescale = 0x1p100, kLogRescale = 69.31471805599453;

JMMSE_INLINE Mask has_any(Columns flat) { return sum(0, flat.rows, flat) != 0; }

JMMSE_INLINE Mask is_rescaled(Real flag) { return flag > kLogRescale + 0.5f; }

// Keeps the pivots of the flat columns of L within range. then(j, factor) follows each column that is scaled.
// See `rescaled` in rotation.py for kBackwards.
template <bool kBackwards = false, class Then>
JMMSE_INLINE void rescale(Columns L, Columns flat, Then then) {
  for (int j = 0; kCareful && j < L.cols; ++j) {
    Mask may_shrink = kBackwards ? flat(j) != 0 : is_rescaled(flat(j));
    Mask up = (flat(j) != 0) & (L(j, j) < 1 / kRescale), down = may_shrink & (L(j, j) > kRescale);
    if (!any(up | down)) continue;
    Real factor = select(up, kRescale, select(down, 1 / kRescale, Real(1)));
    for (int i = j; i < L.rows; ++i) L(i, j) = L(i, j) * factor;
    flat(j) = flat(j) + keep(up, Real(kLogRescale)) - keep(down, Real(kLogRescale));
    then(j, factor);
  }
}

// Going backwards through damped steps, a flat z grows without bound. Its product with a slope of 0 must stay 0.
JMMSE_INLINE void keep_in_range(Columns z) {
  constexpr Float kLimit = kCareful ? 1e200 : 1e30;
  fill(z, [&](int i, int j)
              INLINED { return select(z(i, j) > kLimit, kLimit, select(z(i, j) < -kLimit, -kLimit, z(i, j))); });
}

// The variances that the finite columns of a lower triangular L give, and those that the flat ones do, over κ.
JMMSE_INLINE void split_variances(Columns L, Columns flat, Columns of_finite, Columns of_flat) {
  for (int i = 0; i < L.rows; ++i) {
    of_finite(i) = sum(0, i + 1, [&](int k) INLINED { return keep(flat(k) == 0, abs2(L(i, k))); });
    of_flat(i) = sum(0, i + 1, [&](int k) INLINED { return keep(flat(k) != 0, abs2(L(i, k))); });
  }
}

// Brings L to the form of `Cholesky` in _covariance.py.
JMMSE_INLINE void reduce(Columns L, Columns flat, Columns log_scale, Real tolerance) {
  for (int j = 0; j < L.cols; ++j) {
    Real pivot = select(flat(j) != 0, L(j, j), 1);
    LogProduct scale;
    scale.multiply(pivot);
    log_scale(j) = keep(flat(j) != 0, scale.log() - (flat(j) - 1));
    for (int i = j + 1; i < L.rows; ++i) L(i, j) = L(i, j) / pivot;
  }
  for (int j = L.cols - 1; j >= 0; --j) {
    Mask is_flat = flat(j) != 0;
    if (!any(is_flat)) continue;
    for (int k = 0; k < j; ++k) {
      for (int i = j + 1; i < L.rows; ++i) {
        Real taken = L(j, k) * L(i, j), left = without_residue(L(i, k) - taken, magnitude(taken), 2 * tolerance);
        L(i, k) = select(is_flat & (flat(i) == 0), left, L(i, k));
      }
      L(j, k) = keep((flat(k) != 0) | !is_flat, L(j, k));
    }
    L(j, j) = select(is_flat, infinity(), L(j, j));
  }
}

// Whether a row has more than this share of its terms in some flat column.
JMMSE_INLINE Mask sees_flat_column(Link link, Columns h, Float share) {
  return !all_of(h.rows, [&](int k) INLINED {
    Real terms = sum(k, h.rows, [&](int j) INLINED { return magnitude(h(j) * link.basis(j, k)); });
    return (link.flat(k) == 0) | (magnitude(dot(h, link.basis.column(k), k)) <= share * terms);
  });
}

// Sets x(k) so that the row x has this share in column k of the lower triangular L, for the columns that are `wanted`.
template <class Entry, class Share, class Wanted>
JMMSE_INLINE void solve_for_shares(Columns L, Entry x, Share share, Wanted wanted) {
  for (int k = L.cols - 1; k >= 0; --k) {
    Mask solves = wanted(k);
    if (!any(solves)) continue;
    Real of_later = sum(k + 1, L.rows, [&](int i) INLINED { return x(i) * L(i, k); });
    x(k) = select(solves, (share(k) - of_later) / L(k, k), x(k));
  }
}

// Going backwards, the share of a row x in each flat column is known. Rounding leaves it a little off, and a damped
// transition would magnify that at each step beside the column. This restores it, for the columns that are `wanted`.
template <class Entry, class Share, class Wanted>
JMMSE_INLINE void restore_shares(Link link, Entry x, Share share, Wanted wanted) {
  solve_for_shares(link.basis, x, share, [&](int k) INLINED { return (link.flat(k) != 0) & wanted(k); });
}

// No result that the data determine depends on the predicted mean along a flat column, so x has no share in any.
template <class Entry>
JMMSE_INLINE void remove_shares(Link link, Entry x, Mask where = everywhere(true)) {
  restore_shares(link, x, [](int) INLINED { return Real(0); }, [&](int) INLINED { return where; });
}

JMMSE_INLINE void remove_shares_of_rows(Link link, Columns X, Mask where = everywhere(true)) {
  for (int i = 0; i < X.rows; ++i) remove_shares(link, [&](int k) INLINED -> Real& { return X(i, k); }, where);
}

JMMSE_INLINE void remove_shares_on_both_sides(Link link, Columns X, Mask where = everywhere(true)) {
  remove_shares_of_rows(link, X, where);
  for (int j = 0; j < X.cols; ++j) remove_shares(link, X.column(j), where);
}

// Moving the predicted mean along a flat column only moves that column's z back, if later rows determine it.
JMMSE_INLINE void restore_response(Link link, Columns response) {
  for (int i = 0; i < response.rows; ++i) {
    restore_shares(
        link, [&](int k) INLINED -> Real& { return response(i, k); }, [&](int k) INLINED { return Real(-(i == k)); },
        [&](int k) INLINED { return link.stays_open(k) == 0; });
  }
}

// Sets `stays_open`, from that of the next step, which it then replaces.
JMMSE_INLINE void find_open(Link link, Columns later) {
  fill(link.stays_open, [&](int i, int) INLINED {
    return keep(!all_of(later.rows,
                        [&](int k) INLINED {
                          return ((link.G(i, k) == 0) | (later(k) == 0)) &
                                 ((link.E(i, k) == 0) | (link.E_flat(k) == 0));
                        }),
                Real(1));
  });
  fill(later, link.stays_open);
}
