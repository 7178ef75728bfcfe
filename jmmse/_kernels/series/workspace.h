// All that a group of lanes keeps. A Columns that holds one of the caller's has its rows as columns.
#pragma once

// The mean, and beside it the probes of means.py. The fast path adds its two probes up.
enum TrackColumn { kOfMean, kOfRows, kCarried = kCareful ? 2 : 1, kTrackColumns };

// How many steps of something a block keeps.
JMMSE_INLINE int copies(const Shape& s, bool varies) { return varies ? s.block : 1; }

JMMSE_INLINE bool noise_varies(const Shape& s) { return s.varies(kNoise) || s.varies(kMask); }
JMMSE_INLINE bool rows_vary(const Shape& s) { return noise_varies(s) || s.varies(kH); }

// A block of one array: a column for each step, or one for all.
struct Timeline {
  Columns steps;

  JMMSE_INLINE Timeline(const Shape& s, Arena& arena, Slot slot) {
    int entries = s.has(slot) * entries_of(s, slot);
    steps = {arena.reserve(Count(entries) * copies(s, s.varies(slot))), entries, s.block, s.varies(slot) * entries};
  }
  JMMSE_INLINE Columns at(int t, int rows, int cols = 1) const { return {steps.column(t).data, rows, cols, rows}; }
};

// The inputs of one step, as inputs.py prepares them.

struct Noise {
  Columns observed, sd, slopes;
  Real &has_exact, &fault;

  JMMSE_INLINE Noise(const Shape& s, Arena& a)
      : observed(a.take_columns(s.m)),
        sd(a.take_columns(s.m)),
        slopes(a.take_columns(s.m * s.has_dense_noise(), s.m)),
        has_exact(a.take_one<Real>()),
        fault(a.take_one<Real>()) {}
};

struct Rows {
  Columns h, size;  // a column for each row
  Real& fault;

  JMMSE_INLINE Rows(const Shape& s, Arena& a)
      : h(a.take_columns(s.n, s.m)), size(a.take_columns(s.n, s.m)), fault(a.take_one<Real>()) {}
};

struct Transition {
  Columns A, rounding;
  Real& fault;

  JMMSE_INLINE Transition(const Shape& s, Arena& a)
      : A(a.take_columns(s.n, s.n)), rounding(a.take_columns(s.n, s.n)), fault(a.take_one<Real>()) {}
};

struct Spread {
  Columns factor, variances, unresolved;
  Real& fault;

  JMMSE_INLINE Spread(const Shape& s, Arena& a)
      : factor(a.take_columns(s.n, s.n)),
        variances(a.take_columns(s.n)),
        unresolved(a.take_columns(s.n)),
        fault(a.take_one<Real>()) {}
};

// The predicted covariance.
struct Factor {
  Columns L, flat, unresolved;
  Columns terms;  // on the fast path: each variance, were there no cancellation in it
  Real& has_exact;

  JMMSE_INLINE Factor(const Shape& s, Arena& a)
      : L(a.take_columns(s.n, s.n)),
        flat(a.take_columns(s.n)),
        unresolved(a.take_columns(s.n)),
        terms(a.take_columns(s.n * !kCareful)),
        has_exact(a.take_one<Real>()) {}

  JMMSE_INLINE void copy(const Factor& other) const {
    fill(L, other.L), fill(flat, other.flat), fill(unresolved, other.unresolved), fill(terms, other.terms);
    has_exact = other.has_exact;
  }
};

struct ModelTotals {
  LogProduct sds;
  Real dof = 0, flat_left = 0, inflation = 0;
  Real prior_is_unresolved = 0;
  Real retry = 0;  // not 0 if the fast path leaves the series to the careful one
};

// What the covariances leave of one step for the means. See covariances.py.
struct Gains {
  Columns variances, information;  // of the states that are returned
  Real &update_fault, &predict_fault;
  Columns gain, precision, innovation_var;

  JMMSE_INLINE Gains(const Shape& s, Arena& a)
      : variances(a.take_columns(s.n)),
        information(a.take_columns(s.n)),
        update_fault(a.take_one<Real>()),
        predict_fault(a.take_one<Real>()),
        gain(a.take_columns(s.n, s.m)),
        precision(a.take_columns(s.m)),
        innovation_var(a.take_columns(s.m)) {}
};

// The predicted state is its mean + basis z, and z = G z⁺ + z_gain e + E ξ.
struct Link {
  Columns basis, G, E, z_gain;

  JMMSE_INLINE Link(const Shape& s, Arena& a)
      : basis(a.take_columns(s.n, s.n)),
        G(a.take_columns(s.n, s.n)),
        E(a.take_columns(s.n, s.n)),
        z_gain(a.take_columns(s.n, s.m)) {}
};

// The part of one step's gradient that the data do not enter. See gradient.h.
struct ModelTerms {
  Columns process, transition, H, noise;

  JMMSE_INLINE ModelTerms(const Shape& s, Arena& a)
      : process(a.take_columns(s.n, s.has_factored_process() ? s.n : 1)),
        transition(a.take_columns(s.n * s.has(kTransitionBar), s.n)),
        H(a.take_columns(s.n * s.has(kHBar), s.m)),
        noise(a.take_columns(s.m, s.has_dense_noise() ? s.m : 1)) {}
};

// The predicted mean and its probes.
struct Means {
  Columns columns;

  JMMSE_INLINE Means(const Shape& s, Arena& a) : columns(a.take_columns(s.n, kTrackColumns)) {}
};

struct Totals {
  Real chi2 = 0, chi2_excess = 0;  // the second is what rounding has added to the first
  Real chi2_of_rounding = 0, y_sizes = 0, term_sizes = 0;
  Real status = 0, step = -1;

  JMMSE_INLINE void note(int t, Real fault) {
    if (kCareful) step = select((status == 0) & (fault != 0), Real(t), step);
    series::note(status, fault);
  }
};

// The cotangents of one series: a block of each, or its sum so far if the input is constant.
struct Cotangents {
  Timeline H, y, noise, transition, process, drift;

  JMMSE_INLINE Cotangents(const Shape& s, Arena& a)
      : H(s, a, kHBar),
        y(s, a, kYBar),
        noise(s, a, kNoiseBar),
        transition(s, a, kTransitionBar),
        process(s, a, kProcessBar),
        drift(s, a, kDriftBar) {}
};

// One series so far.
struct Track {
  Columns columns, reach;
  Totals& totals;
  Columns z, r;  // going backwards: the smoothed z with its probes, and the gradient in the predicted mean

  JMMSE_INLINE Track(const Shape& s, Arena& a)
      : columns(a.take_columns(s.n, kTrackColumns)),
        reach(a.take_columns(s.n)),
        totals(a.take_one<Totals>()),
        z(a.take_columns(s.n, kTrackColumns)),
        r(a.take_columns(s.n)) {}
};

// What the pass backwards needs of one step of one series.
struct History {
  Columns predicted, innovations;

  JMMSE_INLINE History(const Shape& s, Arena& a)
      : predicted(a.take_columns(s.n, kTrackColumns)), innovations(a.take_columns(s.m, kTrackColumns)) {}
};

// The temporaries of a pass. If n is known in advance they are local, so that they can stay in registers.
template <int N>
class Scratch {
 public:
  JMMSE_INLINE static constexpr Count size(int n) { return Count(n + 1) * (3 * n + 20); }
  JMMSE_INLINE Arena arena(Real* otherwise) { return Arena(N ? local_ : otherwise); }

 private:
  Real local_[size(N)];
};

struct Workspace {
  const Shape& shape;
  Limits limits;
  Arena arena;
  ModelTotals& totals;
  Factor factor;
  Spread prior;
  Columns later_z, curvature, peak_curvature, response;  // going backwards: see smoother.h and gradient.h
  Real* scratch;
  Records<Transition> transitions;
  Records<Spread> processes;
  Records<Track> tracks;
  Records<Gains> gains;
  Records<Noise> noises;
  Records<Rows> rows;
  Timeline y, drift, mean, factors, covariances;
  Columns of_rows;  // temporaries with a row for each observation
  Real* staging;    // a block of any input on its way in, or of a result on its way out
  Records<Link> links;
  Records<ModelTerms> terms;
  Records<History> history;
  Records<Cotangents> cotangents;

  JMMSE_INLINE Workspace(const Shape& s, Real* memory)
      : shape(s),
        limits(s),
        arena(memory),
        totals(arena.take_one<ModelTotals>()),
        factor(s, arena),
        prior(s, arena),
        later_z(arena.take_columns(s.n, s.n)),
        curvature(arena.take_columns(s.n, s.n)),
        peak_curvature(arena.take_columns(s.n)),
        response(arena.take_columns(s.n, s.n)),
        scratch(arena.reserve(Scratch<0>::size(s.n) + factoring_size(s))),
        transitions(s, arena, copies(s, s.varies(kTransition))),
        processes(s, arena, copies(s, s.varies(kProcess))),
        tracks(s, arena, s.bundle),
        gains(s, arena, s.block),
        noises(s, arena, copies(s, noise_varies(s))),
        rows(s, arena, copies(s, rows_vary(s))),
        y(s, arena, kY),
        drift(s, arena, kDrift),
        mean(s, arena, kMean),
        factors(s, arena, kPosteriorFactor),
        covariances(s, arena, kCov),
        of_rows(arena.take_columns(s.m, 2 + s.n * (s.has(kNoiseBar) && s.has_dense_noise()))),
        staging(arena.reserve(staging_size(s))),
        links(s, arena, s.block * s.is_linked()),
        terms(s, arena, s.block * s.is_reverse()),
        history(s, arena, s.block * s.goes_back()),
        cotangents(s, arena, s.bundle * s.is_reverse()) {}

 private:
  JMMSE_INLINE static Count factoring_size(const Shape& s) { return Count(s.n + 9) * (s.prior_cols + s.process_cols); }

  JMMSE_INLINE static Count staging_size(const Shape& s) {
    auto block = [&](Slot slot) INLINED { return Count(entries_of(s, slot)) * copies(s, s.varies(slot)); };
    return block(kH) + block(kNoise) + block(kTransition) + block(kProcess) + s.n * (s.n + s.prior_cols) +
           s.block * (s.m + s.n);
  }
};

// The state before each block, for the way back. Only this grows with the length of a series.
struct Checkpoints {
  Arena arena;
  Records<Factor> factors;
  Records<Means> means;

  JMMSE_INLINE Checkpoints(const Shape& s, Real* memory)
      : arena(memory),
        factors(s, arena, Count(count_blocks(s)) * s.goes_back()),
        means(s, arena, Count(count_blocks(s)) * s.bundle * s.goes_back()) {}
};

// A pass over one block, Pass<N>(workspace, ...).run(block). N is n where that is known in advance, or else 0.
template <template <int> class Pass, int N, class... Args>
JMMSE_OUTLINE void run_sized(Shape shape, Real* memory, Block block, Args... args) {
  if (N) shape.n = N;
  Workspace workspace(shape, memory);
  Scratch<N> scratch;
  Arena arena = scratch.arena(workspace.scratch);
  Pass<N>(workspace, arena, args...).run(block);
}

// Small models are mostly loop overhead, so each small n has a copy of its own.
template <template <int> class Pass, int N = kUnrolledSizes, class... Args>
JMMSE_INLINE void run_pass(const Shape& shape, Real* memory, Block block, Args... args) {
  if constexpr (N > kFixedSize) {
    if (shape.n != N) return run_pass<Pass, N - 1>(shape, memory, block, args...);
  }
  run_sized<Pass, N>(shape, memory, block, args...);
}
