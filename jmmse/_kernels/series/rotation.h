// Givens rotations of a factor's columns, which may be flat. See rotation.py.
//
// With kTidy they know of flat columns, and sums lose their residue. A flag is a Real that is 0 or 1.
#pragma once

constexpr Float kLeastSquare = kUnderflowMargin * Float(kCareful ? 0x1p-1022 : 0x1p-126);

// The rotations that give a lead all of the columns' shares in one linear function.
template <bool kTidy>
class Sweep {
 public:
  JMMSE_INLINE Sweep(Matrix turns, Real tolerance) : turns_(turns), tolerance_(tolerance) {}

  // Starts from a finite lead with the share `length`. Updates the flags of the columns.
  template <class Share>
  JMMSE_INLINE void plan(Real first_length, Share share, Matrix flat) {
    length = first_length;
    is_flat = everywhere(false);
    Real square = abs2(length);
    for (int k = turns_.cols - 1; k >= 0; --k) {
      Real p = share(k);
      Mask turns = !(p * p <= kLeastSquare), column_is_flat = kTidy ? flat(k) != 0 : everywhere(false);
      // Beside a flat one, a finite one counts for nothing.
      Mask lead_counts = is_flat | !(column_is_flat & turns), column_counts = turns & (column_is_flat | !is_flat);
      square = kTidy ? keep(lead_counts, square) + keep(column_counts, p * p) : square + keep(turns, p * p);
      Real longer = square_root(square), inverse = 1 / longer;
      turns_(kCos, k) = select(turns, length * inverse, 1);
      turns_(kSin, k) = keep(turns, p * inverse);
      length = select(turns, longer, length);
      if (!kTidy) continue;
      turns_(kLeadKeeps, k) = keep(lead_counts, turns_(kCos, k));
      turns_(kLeadTakes, k) = keep(column_counts, turns_(kSin, k));
      flat(k) = keep(is_flat | !turns, flat(k));
      is_flat = is_flat | (column_is_flat & turns);
    }
  }

  // Rotates the rows from `first` on.
  JMMSE_INLINE void apply(Matrix lead, Matrix columns, int first) const { rotate<false>(lead, columns, first); }

  // For lower triangular columns and a lead that starts at zero.
  JMMSE_INLINE void apply_to_lower(Matrix lead, Matrix columns) const { rotate<true>(lead, columns, 0); }

  enum Row { kCos, kSin, kLeadKeeps, kLeadTakes, kRows };

  Real length;  // the lead's share
  Mask is_flat;

 private:
  template <bool kLower>
  JMMSE_INLINE void rotate(Matrix lead, Matrix columns, int first) const {
    in_strips(first, columns.rows, [&](int top, int bottom, auto strip) INLINED {
      auto x = kLower ? strip.of([](int) INLINED { return Real(0); }) : strip.at(lead(top));
      for (int k = (kLower ? bottom : columns.cols) - 1; k >= 0; --k) {
        auto w = strip.at(columns(top, k));
        Real cos = turns_(kCos, k), sin = turns_(kSin, k);
        tidy_sum(w * cos, x * -sin).store(columns(top, k));
        x = kTidy ? tidy_sum(x * turns_(kLeadKeeps, k), w * turns_(kLeadTakes, k)) : x * cos + w * sin;
      }
      x.store(lead(top));
    });
  }

  template <class T>
  JMMSE_INLINE T tidy_sum(T a, T b) const {
    return kTidy ? without_residue(a + b, magnitude(a) + magnitude(b), tolerance_) : a + b;
  }

  Matrix turns_;
  Real tolerance_;
};

JMMSE_INLINE Matrix take_turns(Arena& arena, int columns) { return arena.take(Sweep<true>::kRows, columns); }

// Makes the lower triangular L the factor of [L, W]. then(j, sweep) follows each pivot.
template <bool kTidy, class Then>
JMMSE_INLINE void triangularize(Matrix L, Matrix W, Matrix flat, Sweep<kTidy> sweep, Then then) {
  for (int j = 0; j < L.rows; ++j) {
    sweep.plan(
        L(j, j), [&](int k) INLINED { return W(j, k); }, flat);
    L(j, j) = sweep.length;
    sweep.apply(L.column(j), W, j + 1);
    then(j, sweep);
  }
}

// L = the Cholesky factor of W Wᵀ, with a zero column for each zero pivot. W is overwritten, and so is `flags`.
JMMSE_OUTLINE void lower_factor(Matrix W, Matrix L, Matrix turns, Matrix flags, Real tolerance) {
  clear(L);
  clear(flags);
  triangularize(L, W, flags, Sweep<kCareful>(turns.columns(W.cols), tolerance), [](int, auto&) INLINED {});
}
