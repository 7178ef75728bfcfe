// All that a group of lanes keeps. A Matrix that holds one of the caller's has its rows as columns.
#pragma once

// The mean, and beside it the probes of means.py. The fast path adds its two probes up.
enum TrackColumn { kOfMean, kOfRows, kCarried = kCareful ? 2 : 1, kTrackColumns };

// A block of one array: a column for each step, or one for all.
struct Timeline {
  Matrix steps;

  JMMSE_INLINE Timeline(const Shape& s, Arena& arena, Slot slot, int entries) {
    entries *= s.has(slot);
    steps = {arena.reserve(Count(entries) * (s.varies(slot) ? kBlock : 1)), entries, kBlock, s.varies(slot) * entries};
  }
  JMMSE_INLINE Matrix at(int t, int rows, int cols = 1) const { return {steps.column(t).data, rows, cols, rows}; }
};

// The inputs of one step, as inputs.py prepares them.

struct Noise {
  Matrix observed, sd, slopes;
  Real &has_exact, &fault;

  JMMSE_INLINE Noise(const Shape& s, Arena& a)
      : observed(a.take(s.m)),
        sd(a.take(s.m)),
        slopes(a.take(s.m * s.dense_noise, s.m)),
        has_exact(a.take<Real>()),
        fault(a.take<Real>()) {}
};

struct Rows {
  Matrix h, size;  // a column for each row
  Real& fault;

  JMMSE_INLINE Rows(const Shape& s, Arena& a) : h(a.take(s.n, s.m)), size(a.take(s.n, s.m)), fault(a.take<Real>()) {}
};

struct Transition {
  Matrix A, rounding;
  Real& fault;

  JMMSE_INLINE Transition(const Shape& s, Arena& a)
      : A(a.take(s.n, s.n)), rounding(a.take(s.n, s.n)), fault(a.take<Real>()) {}
};

struct Spread {
  Matrix factor, variances, unresolved;
  Real& fault;

  JMMSE_INLINE Spread(const Shape& s, Arena& a)
      : factor(a.take(s.n, s.n)), variances(a.take(s.n)), unresolved(a.take(s.n)), fault(a.take<Real>()) {}
};

// The predicted covariance.
struct Factor {
  Matrix L, flat, unresolved;
  Matrix terms;  // on the fast path: each variance, were there no cancellation in it
  Real& has_exact;

  JMMSE_INLINE Factor(const Shape& s, Arena& a)
      : L(a.take(s.n, s.n)),
        flat(a.take(s.n)),
        unresolved(a.take(s.n)),
        terms(a.take(s.n * !kCareful)),
        has_exact(a.take<Real>()) {}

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
  Matrix variances, information;  // of the states that are returned
  Real &update_fault, &predict_fault;
  Matrix gain, precision, innovation_var;

  JMMSE_INLINE Gains(const Shape& s, Arena& a)
      : variances(a.take(s.n)),
        information(a.take(s.n)),
        update_fault(a.take<Real>()),
        predict_fault(a.take<Real>()),
        gain(a.take(s.n, s.m)),
        precision(a.take(s.m)),
        innovation_var(a.take(s.m)) {}
};

// The predicted state is its mean + basis z, and z = G z⁺ + z_gain e + E ξ.
struct Link {
  Matrix basis, G, E, z_gain;

  JMMSE_INLINE Link(const Shape& s, Arena& a)
      : basis(a.take(s.n, s.n)), G(a.take(s.n, s.n)), E(a.take(s.n, s.n)), z_gain(a.take(s.n, s.m)) {}
};

// The part of one step's gradient that the data do not enter. See gradient.h.
struct ModelTerms {
  Matrix process, transition, H, noise;

  JMMSE_INLINE ModelTerms(const Shape& s, Arena& a)
      : process(a.take(s.n, s.factored_process ? s.n : 1)),
        transition(a.take(s.n * s.has(kTransitionBar), s.n)),
        H(a.take(s.n * s.has(kHBar), s.m)),
        noise(a.take(s.m, s.dense_noise ? s.m : 1)) {}
};

// The predicted mean and its probes.
struct Means {
  Matrix columns;

  JMMSE_INLINE Means(const Shape& s, Arena& a) : columns(a.take(s.n, kTrackColumns)) {}
};

struct Totals {
  Real chi2 = 0, chi2_of_rounding = 0, y_sizes = 0, term_sizes = 0;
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
      : H(s, a, kHBar, s.m * s.n),
        y(s, a, kYBar, s.m),
        noise(s, a, kNoiseBar, s.dense_noise ? s.m * s.m : s.m),
        transition(s, a, kTransitionBar, s.n * s.n),
        process(s, a, kProcessBar, s.factored_process ? s.n * s.n : s.n),
        drift(s, a, kDriftBar, s.n) {}
};

// One series so far.
struct Track {
  Matrix columns, reach;
  Totals& totals;
  Matrix z, r;  // going backwards: the smoothed z with its probes, and the gradient in the predicted mean

  JMMSE_INLINE Track(const Shape& s, Arena& a)
      : columns(a.take(s.n, kTrackColumns)),
        reach(a.take(s.n)),
        totals(a.take<Totals>()),
        z(a.take(s.n, kTrackColumns)),
        r(a.take(s.n)) {}
};

// What the pass backwards needs of one step of one series.
struct History {
  Matrix predicted, innovations;

  JMMSE_INLINE History(const Shape& s, Arena& a)
      : predicted(a.take(s.n, kTrackColumns)), innovations(a.take(s.m, kTrackColumns)) {}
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
  Matrix later_z, curvature, peak_curvature, response;  // going backwards: see smoother.h and gradient.h
  Real* scratch;
  Records<Transition> transitions;
  Records<Spread> processes;
  Records<Track> tracks;
  Records<Gains> gains;
  Records<Noise> noises;
  Records<Rows> rows;
  Timeline y, drift, mean, factors, covariances;
  Matrix of_rows;  // temporaries with a row for each observation
  Real* staging;   // a block of any input on its way in, or of a result on its way out
  Records<Link> links;
  Records<ModelTerms> terms;
  Records<History> history;
  Records<Cotangents> cotangents;
  Records<Factor> saved_factors;
  Records<Means> saved_means;

  JMMSE_INLINE Workspace(const Shape& s, Real* memory)
      : shape(s),
        limits(s),
        arena(memory),
        totals(arena.take<ModelTotals>()),
        factor(s, arena),
        prior(s, arena),
        later_z(arena.take(s.n, s.n)),
        curvature(arena.take(s.n, s.n)),
        peak_curvature(arena.take(s.n)),
        response(arena.take(s.n, s.n)),
        scratch(arena.reserve(Scratch<0>::size(s.n) + factoring_size(s))),
        transitions(s, arena, copies(s.varies(kTransition))),
        processes(s, arena, copies(s.varies(kProcess))),
        tracks(s, arena, s.bundle),
        gains(s, arena, kBlock),
        noises(s, arena, copies(s.varies(kNoise) || s.varies(kMask))),
        rows(s, arena, copies(s.varies(kNoise) || s.varies(kMask) || s.varies(kH))),
        y(s, arena, kY, s.m),
        drift(s, arena, kDrift, s.n),
        mean(s, arena, kMean, s.n),
        factors(s, arena, kFactor, s.n * s.n),
        covariances(s, arena, kCov, s.n * s.n),
        of_rows(arena.take(s.m, 2 + s.n * (s.has(kNoiseBar) && s.dense_noise))),
        staging(arena.reserve(staging_size(s))),
        links(s, arena, kBlock * s.is_linked()),
        terms(s, arena, kBlock * s.is_reverse()),
        history(s, arena, kBlock * s.goes_back()),
        cotangents(s, arena, s.bundle * s.is_reverse()),
        saved_factors(s, arena, Count(s.blocks()) * s.goes_back()),
        saved_means(s, arena, Count(s.blocks()) * s.bundle * s.goes_back()) {}

 private:
  JMMSE_INLINE static int copies(bool varies) { return varies ? kBlock : 1; }

  JMMSE_INLINE static Count factoring_size(const Shape& s) { return Count(s.n + 9) * (s.prior_cols + s.process_cols); }

  JMMSE_INLINE static Count staging_size(const Shape& s) {
    auto block = [&](Slot slot, Count entries) INLINED { return entries * copies(s.varies(slot)); };
    return block(kH, s.m * s.n) + block(kNoise, s.dense_noise ? s.m * s.m : s.m) + block(kTransition, s.n * s.n) +
           block(kProcess, s.n * s.process_cols) + s.n * (s.n + s.prior_cols) + kBlock * (s.m + s.n);
  }
};

// The steps [first, first + count).
struct Block {
  int first, count;

  JMMSE_INLINE Block(const Shape& s, int index) : first(index * kBlock), count(smaller(kBlock, s.steps - first)) {}
  // Whether a transition follows its t-th step.
  JMMSE_INLINE bool goes_on(const Shape& s, int t) const { return first + t + 1 < s.steps; }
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
  if constexpr (N > 0) {
    if (shape.n != N) return run_pass<Pass, N - 1>(shape, memory, block, args...);
  }
  run_sized<Pass, N>(shape, memory, block, args...);
}
