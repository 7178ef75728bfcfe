// Givens rotations of a factor's columns, which may be flat. See rotation.py.
//
// With kTidy they know of flat columns, and sums lose their residue. A column's flag is a Real that is 0 if it is
// finite. A flat one has the weight 1 + w, and stands for exp(-w) times its entries, which then never underflow.
#pragma once

constexpr Float kLeastSquare = kUnderflowMargin * Float(kCareful ? 0x1p-1022 : 0x1p-126);

// Fewer columns have too few zeros to repay looking for them.
constexpr int kLeastSkipped = 4;

// One rotation for each column that has a share in some lane. Where either side is flat, the lead has coefficients of
// its own.
struct Turns {
  Columns cos, sin, lead_keeps, lead_takes, tolerances, squares, lengths;
  int* columns;  // to which each belongs, unless they are so few that none is skipped

  JMMSE_INLINE Turns(Arena& a, int count)
      : cos(a.take_columns(count)),
        sin(a.take_columns(count)),
        lead_keeps(a.take_columns(count)),
        lead_takes(a.take_columns(count)),
        tolerances(a.take_columns(count)),
        squares(a.take_columns(count)),
        lengths(a.take_columns(count + 1)),
        columns(take_integers<int>(a, count > kDenseStates ? count : 0)) {}
};

// The rotations that give a lead all of the columns' shares in one linear function.
template <bool kTidy>
class Sweep {
 public:
  JMMSE_INLINE Sweep(Turns turns, Tolerance tolerance) : t_(turns), tolerance_(tolerance) {}

  // Starts from a lead with the share `first_length` and this flag. Updates the flags of the columns.
  template <class Share>
  JMMSE_INLINE void plan(Real first_length, Share share, Columns flat, Real first_flag = 0) {
    int count = t_.cos.rows, turn = count;
    idle_ = 0, length = first_length;
    flag = first_flag, is_flat = kTidy ? flag != 0 : everywhere(false);
    Real square = abs2(first_length);
    for (int k = count - 1; k >= 0; --k) {
      Real p = share(k);
      Mask turns = !(p * p <= kLeastSquare), column_is_flat = kTidy ? turns & (flat(k) != 0) : everywhere(false);
      // The hint keeps the rotation's code in line.
      if ((lists() || marks_idle()) && __builtin_expect(!any(turns), 0)) {
        if (marks_idle()) idle_ |= 1u << k;
        continue;
      }
      turn = lists() ? turn - 1 : k;
      if (lists()) t_.columns[turn] = k;
      // Beside a flat one, a finite one counts for nothing.
      Mask lead_counts = is_flat | !column_is_flat, column_counts = turns & (column_is_flat | !is_flat);
      // The lead trades flags with a flat column that outweighs it.
      Mask trades = column_is_flat & ((p * p > square) | !is_flat);
      square = kTidy ? keep(lead_counts, square) + keep(column_counts, p * p) : square + keep(turns, p * p);
      if (kStripIsVector) t_.squares(turn) = square;
      t_.sin(turn) = keep(turns, p);
      if (!kStripIsVector) {
        Real before = length;
        normalize(turn, before, length = square_root(square), square);
      }
      if (!kTidy) continue;
      t_.lead_keeps(turn) = keep(lead_counts, Real(1)), t_.lead_takes(turn) = keep(column_counts, Real(1));
      t_.tolerances(turn) = tolerance_.of(column_is_flat & is_flat);
      Real taken = select(trades, flat(k), flag);
      flat(k) = select(trades, flag, flat(k)), flag = taken;
      is_flat = is_flat | column_is_flat;
    }
    last_ = lists() ? turn : 0;
    // With one lane, loops that carry nothing become vectors.
    if (kStripIsVector) {
      t_.lengths(count) = first_length;
      independently(last_, count, [&](int k) INLINED { t_.lengths(k) = square_root(t_.squares(k)); });
      independently(last_, count,
                    [&](int k) INLINED { normalize(k, t_.lengths(k + 1), t_.lengths(k), t_.squares(k)); });
      length = t_.lengths(last_);
    }
    for (int k = last_; kTidy && k < count; ++k) {
      if (is_idle(k)) continue;
      t_.lead_keeps(k) = t_.lead_keeps(k) * t_.cos(k), t_.lead_takes(k) = t_.lead_takes(k) * t_.sin(k);
    }
  }

  // Rotates the rows from `first` on.
  JMMSE_INLINE void apply(Columns lead, Columns columns, int first) const { rotate_all<false>(lead, columns, first); }

  // For lower triangular columns and a lead that starts at zero.
  JMMSE_INLINE void apply_to_lower(Columns lead, Columns columns) const {
    clear(lead), rotate_all<true>(lead, columns, 0);
  }

  Real length, flag;  // the lead's
  Mask is_flat;

 private:
  // A column with no share in any lane needs no rotation. Many columns get a list of those that do. A few keep their
  // places, which the compiler then knows, and the others are marked idle.
  JMMSE_INLINE bool lists() const { return t_.cos.rows > kDenseStates; }
  JMMSE_INLINE bool marks_idle() const { return JMMSE_LANES > 1 && !lists() && t_.cos.rows >= kLeastSkipped; }
  JMMSE_INLINE bool is_idle(int turn) const { return marks_idle() && __builtin_expect(idle_ >> turn & 1, 0); }

  // Until now `sin` holds the share. It takes the lead's length from `before` to `after`, the root of `square`.
  JMMSE_INLINE void normalize(int k, Real before, Real after, Real square) const {
    Real p = t_.sin(k), inverse = 1 / square;  // the division need not wait for the root
    Real cos = before * inverse * after, sin = p * inverse * after;
    t_.cos(k) = select(p != 0, cos, 1);
    t_.sin(k) = keep(p != 0, sin);
  }

  struct Rotation {
    Real cos, sin, lead_keeps, lead_takes, tolerance;
    int column;
  };

  JMMSE_INLINE Rotation rotation(int turn) const {
    Real cos = t_.cos(turn), sin = t_.sin(turn);
    return {cos,
            sin,
            kTidy ? t_.lead_keeps(turn) : cos,
            kTidy ? t_.lead_takes(turn) : sin,
            kTidy ? t_.tolerances(turn) : Real(0),
            lists() ? t_.columns[turn] : turn};
  }

  template <bool kLower>
  JMMSE_INLINE void rotate_all(Columns lead, Columns columns, int first) const {
    if (marks_idle()) return rotate<kLower, 1>(lead, columns, first, columns.cols);
    rotate<kLower, 4>(lead, columns, first, columns.cols);
  }

  // Takes the rotations before `end` down the rows, kAtOnce at a time, so that their coefficients stay in registers.
  template <bool kLower, int kAtOnce>
  JMMSE_INLINE void rotate(Columns lead, Columns columns, int first, int end) const {
    for (; end - last_ >= kAtOnce; end -= kAtOnce) {
      if (kAtOnce == 1 && is_idle(end - 1)) continue;
      Rotation r[kAtOnce];
      unrolled<kAtOnce>([&](int i) INLINED { r[i] = rotation(end - 1 - i); });
      in_strips<kStripIsVector ? kStrip : 1>(
          kLower ? r[kAtOnce - 1].column : first, columns.rows, [&](int top, int, auto strip) INLINED {
            auto x = strip.at(lead(top));
            unrolled<kAtOnce>([&](int i) INLINED {
              auto w = strip.at(columns(top, r[i].column));
              // The product with x comes first, so that it is the one that is fused: x is what the next turn waits for.
              auto kept = x * r[i].lead_keeps, given = x * r[i].sin, taken = w * r[i].lead_takes, left = w * r[i].cos;
              tidy(left - given, left, given, r[i].tolerance).store(columns(top, r[i].column));
              x = tidy(kept + taken, kept, taken, r[i].tolerance);
            });
            x.store(lead(top));
          });
    }
    if constexpr (kAtOnce > 1) rotate<kLower, kAtOnce / 2>(lead, columns, first, end);
  }

  template <class T>
  JMMSE_INLINE static T tidy(T total, T a, T b, Real tolerance) {
    return kTidy ? without_residue(total, magnitude(a) + magnitude(b), tolerance) : total;
  }

  Turns t_;
  Tolerance tolerance_;
  unsigned idle_ = 0;  // a bit for each column
  int last_ = 0;       // the rotations run from the highest number down to this
};

// Makes the lower triangular L the factor of [L, W]. then(j, sweep) follows each pivot. `flat` has the flags of W,
// and `L_flat` those of L, unless it is empty.
template <bool kTidy, class Then>
JMMSE_INLINE void triangularize(Columns L, Columns L_flat, Columns W, Columns flat, Sweep<kTidy> sweep, Then then) {
  for (int j = 0; j < L.rows; ++j) {
    sweep.plan(L(j, j), [&](int k) INLINED { return W(j, k); }, flat, kTidy && L_flat.rows ? L_flat(j) : 0);
    if (kTidy && L_flat.rows) L_flat(j) = sweep.flag;
    L(j, j) = sweep.length;
    sweep.apply(L.column(j), W, j + 1);
    then(j, sweep);
  }
}

// L = the Cholesky factor of W Wᵀ, with a zero column for each zero pivot. W is overwritten, and so is `flags`.
JMMSE_OUTLINE void lower_factor(Columns W, Columns L, Turns turns, Columns flags, Real tolerance) {
  clear(L);
  clear(flags);
  triangularize(L, Columns(), W, flags, Sweep<kCareful>(turns, {tolerance}), [](int, auto&) INLINED {});
}
