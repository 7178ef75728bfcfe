// All that a group of lanes keeps. A Columns that holds one of the caller's has its rows as columns.
#pragma once

// The mean, and beside it the probes of means.py. The fast path has one column for them all.
enum TrackColumn { kOfMean, kOfRows, kCarried = kCareful ? 2 : 1, kOpposed = kCareful ? 3 : 1, kTrackColumns };

// How many steps of something a block keeps.
JMMSE_INLINE int copies(const Shape& s, bool varies) { return varies ? s.block : 1; }

// Of the curvature's root. With this many to spare, folding them in costs about as much as a row does.
JMMSE_INLINE constexpr int root_rows(const Shape& s) { return s.n + s.n / 2 + 1; }

// A block of one array: a column for each step, or one for all.
struct Timeline {
  Columns steps;

  JMMSE_INLINE Timeline(const Shape& s, Arena& arena, Slot slot) : Timeline(s, arena, slot, entries_of(s, slot)) {}
  JMMSE_INLINE Timeline(const Shape& s, Arena& arena, Slot slot, int entries_if_present) {
    int entries = s.has(slot) * entries_if_present;
    steps = {arena.reserve(Count(entries) * copies(s, s.varies(slot))), entries, s.block, s.varies(slot) * entries};
  }
  JMMSE_INLINE Columns at(int t, int rows, int cols = 1) const { return {steps.column(t).data, rows, cols, rows}; }
};

// The inputs of one step, as inputs.py prepares them.

struct Noise {
  Columns observed, sd;
  Columns whitener;  // unit lower triangular: it decorrelates the rows of a dense noise
  Real &has_exact, &fault;

  JMMSE_INLINE Noise(const Shape& s, Arena& a)
      : observed(a.take_columns(s.m)),
        sd(a.take_columns(s.m)),
        whitener(a.take_columns(s.m * s.has_dense_noise(), s.m)),
        has_exact(a.take_one<Real>()),
        fault(a.take_one<Real>()) {}
};

struct Rows {
  Columns h, size;     // a column for each row
  Columns rounded;     // the size of the caller's entries that may have been rounded
  Columns given;       // the caller's, masked or not, for predicting the readings
  Columns correlated;  // h before a dense noise is decorrelated
  Real& fault;

  JMMSE_INLINE Rows(const Shape& s, Arena& a)
      : h(a.take_columns(s.n, s.m)),
        size(a.take_columns(s.n, s.m)),
        rounded(a.take_columns(s.n, s.m * kCareful)),
        given(a.take_columns(s.n, s.m * predicts_readings(s))),
        correlated(a.take_columns(s.n, s.m * s.has_dense_noise())),
        fault(a.take_one<Real>()) {}
};

struct Spread {
  Columns factor, variances, unresolved;
  Columns added;              // the variances that made a process noise semidefinite
  Real &is_doubtful, &fault;  // see `Spread` in inputs.py

  JMMSE_INLINE Spread(const Shape& s, Arena& a)
      : factor(a.take_columns(s.n, s.n)),
        variances(a.take_columns(s.n)),
        unresolved(a.take_columns(s.n)),
        added(a.take_columns(s.n * s.has(kAdded))),
        is_doubtful(a.take_one<Real>()),
        fault(a.take_one<Real>()) {}
};

// The predicted covariance.
struct Factor {
  Columns L, flat, unresolved;
  Columns ignored, lasting;  // see `shown` and `lasting_through_rows` in covariances.py
  // On the fast path: each variance, were there no cancellation in it, and the largest that it and its flat part were.
  Columns terms, peak, flat_peak;
  Real& has_exact;

  JMMSE_INLINE Factor(const Shape& s, Arena& a)
      : L(a.take_columns(s.n, s.n)),
        flat(a.take_columns(s.n)),
        unresolved(a.take_columns(s.n)),
        ignored(a.take_columns(s.n * kCareful)),
        lasting(a.take_columns(s.n)),
        terms(a.take_columns(s.n * !kCareful)),
        peak(a.take_columns(s.n * !kCareful)),
        flat_peak(a.take_columns(s.n * !kCareful)),
        has_exact(a.take_one<Real>()) {}

  JMMSE_INLINE void copy(const Factor& other) const {
    fill(L, other.L), fill(flat, other.flat), fill(unresolved, other.unresolved), fill(terms, other.terms);
    fill(ignored, other.ignored), fill(lasting, other.lasting);
    fill(peak, other.peak), fill(flat_peak, other.flat_peak);
    has_exact = other.has_exact;
  }
};

struct ModelTotals {
  LogProduct sds;
  Real dof = 0, flat_left = 0, inflation = 0;
  Real log_rescale = 0;              // by which `sds` is too large
  Real flat_when_rescaled = 0;       // see `Filter` in recursion.py
  Real has_exact = 0, has_flat = 0;  // up to the end of this block, and at its start
  Real retry = 0;                    // not 0 if the fast path leaves the series to the careful one
};

// What the covariances leave of one step for the means. See covariances.py.
struct Gains {
  Columns variances, information;  // of the states that are returned
  Real &update_fault, &predict_fault;
  Columns gain, precision, innovation_var, lasting;

  JMMSE_INLINE Gains(const Shape& s, Arena& a)
      : variances(a.take_columns(s.n)),
        information(a.take_columns(s.n)),
        update_fault(a.take_one<Real>()),
        predict_fault(a.take_one<Real>()),
        gain(a.take_columns(s.n, s.m)),
        precision(a.take_columns(s.m)),
        innovation_var(a.take_columns(s.m)),
        lasting(a.take_columns(s.n)) {}
};

// The predicted state is its mean + basis z, and z = G z⁺ + z_gain e + E ξ.
struct Link {
  Columns basis, G, E, z_gain;
  // In a block with flat columns: the flags of the basis and of E, and the z that all the data leave open.
  Columns flat, E_flat, stays_open;

  JMMSE_INLINE Link(const Shape& s, Arena& a)
      : basis(a.take_columns(s.n, s.n)),
        G(a.take_columns(s.n, s.n * is_linked(s))),
        E(a.take_columns(s.n, s.n * is_linked(s))),
        z_gain(a.take_columns(s.n, s.m * is_linked(s))),
        flat(a.take_columns(s.n)),
        E_flat(a.take_columns(s.n * is_linked(s))),
        stays_open(a.take_columns(s.n * is_linked(s))) {}
};

// The part of one step's gradient that the data do not enter. See gradient.h.
struct ModelTerms {
  Columns process, transition, H, noise;

  JMMSE_INLINE ModelTerms(const Shape& s, Arena& a)
      : process(a.take_columns(s.n, s.has_factored_process() ? s.n : 1)),
        transition(a.take_columns(s.n * s.has(kTransitionBar), s.n)),
        H(a.take_columns(s.n * s.has(kHBar), s.m)),
        noise(a.take_columns(s.m, s.has_dense_noise() && s.has(kNoiseBar) ? s.m : 1)) {}
};

struct Totals {
  Real chi2 = 0, chi2_excess = 0;  // the second is what rounding has added to the first
  Real chi2_of_rounding = 0, y_sizes = 0, term_sizes = 0;
  Real has_exact = 0, has_noisy = 0, exact_spread = 0, exact_cancellation = 1;  // see means.py
  Real hides_variance = 0, is_doubtful = 0;
  Real status = 0, step = -1;

  JMMSE_INLINE void note(int t, Real fault) {
    if (kCareful) step = select((status == 0) & (fault != 0), Real(t), step);
    series::note(status, fault);
  }
};

// The cotangents of one series: a block of each, or its sum so far if the input is constant. That of a
// factored process noise is in its covariance.
struct Cotangents {
  Timeline H, y, noise, transition, process, drift;

  JMMSE_INLINE Cotangents(const Shape& s, Arena& a)
      : H(s, a, kHBar),
        y(s, a, kYBar),
        noise(s, a, kNoiseBar),
        transition(s, a, kTransitionBar),
        process(s, a, kProcessBar, s.has_factored_process() ? s.n * s.n : s.n),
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
  Columns lambda, later_r, smoothed;  // of gradient.h, for the gradient of the smoothed means

  JMMSE_INLINE History(const Shape& s, Arena& a)
      : predicted(a.take_columns(s.n, kTrackColumns)),
        innovations(a.take_columns(s.m, kTrackColumns)),
        lambda(a.take_columns(s.m * reads_smoothed_means(s))),
        later_r(a.take_columns(s.n * reads_smoothed_means(s))),
        smoothed(a.take_columns(s.n * reads_smoothed_means(s))) {}
};

// The records of states_gradient.h. First, the cotangents of the smoothed z.
struct ZBar {
  Columns mean, covariance;

  JMMSE_INLINE ZBar(const Shape& s, Arena& a)
      : mean(a.take_columns(s.n * reads_smoothed_means(s))),
        covariance(a.take_columns(s.n, s.n * (s.smooth && reads_covariances(s)))) {}

  JMMSE_INLINE void copy(const ZBar& other) const { fill(mean, other.mean), fill(covariance, other.covariance); }
};

// The cotangents of the predicted state, and what goes backwards beside them.
struct StateBar {
  Columns mean, z_mean, covariance, z_cross, z_covariance, response;
  Real& reads_open;  // whether a later mean that the loss reads is that of an open coordinate

  JMMSE_INLINE StateBar(const Shape& s, Arena& a)
      : mean(a.take_columns(s.n)), z_mean(a.take_columns(s.n)), reads_open(a.take_one<Real>()) {
    int size = s.n * pulls_back_covariances(s);
    covariance = a.take_columns(s.n, size), response = a.take_columns(s.n, size * s.smooth);
    z_cross = a.take_columns(s.n, size * moves_matrices(s)),
    z_covariance = a.take_columns(s.n, size * moves_matrices(s));
  }
};

// How the filtered mean responds to the predicted one, and how it and z respond to each row's y.
struct StepResponse {
  Columns kept, mean_to_y, z_to_y;
  Columns WK, ZY, of_z, of_state;  // temporaries

  JMMSE_INLINE StepResponse(const Shape& s, Arena& a) {
    int is_used = pulls_back_covariances(s);
    auto for_each_row = [&]() INLINED { return a.take_columns(s.n, s.m * is_used); };
    kept = a.take_columns(s.n, s.n * is_used), mean_to_y = for_each_row(), z_to_y = for_each_row();
    WK = for_each_row(), ZY = for_each_row(), of_z = for_each_row(), of_state = for_each_row();
  }
};

// The temporaries of a pass. If n is known in advance they are local, so that they can stay in registers.
template <int N>
class Scratch {
 public:
  JMMSE_INLINE static constexpr Count size(int n) { return Count(n + 1) * (3 * n + 26); }
  JMMSE_INLINE Arena arena(Real* otherwise) { return Arena(N ? local_ : otherwise); }

 private:
  Real local_[size(N)];
};

struct Workspace : Shaped {
  Limits limits;
  Arena arena;
  ModelTotals& totals;
  Factor factor;
  Spread prior;
  Columns later_z, later_flat, response;              // going backwards: see smoother.h and gradient.h
  Columns curvature, curvature_root, peak_curvature;  // see curvature.h
  Real* scratch;
  Records<Transition> transitions;
  Records<Spread> processes;
  Records<Track> tracks;
  Records<Gains> gains;
  Records<Noise> noises;
  Records<Rows> rows;
  Timeline y, drift, mean, factors, log_scales, covariances, reading_mean, reading_var, reading_cov;
  Timeline mean_bar, var_bar, cov_bar, reading_mean_bar, reading_var_bar, reading_cov_bar;
  Columns of_rows;  // temporaries with a row for each observation
  Real* staging;    // a block of any input on its way in or of a result on its way out, or a step's H or noise
  Records<Link> links;
  Records<ModelTerms> terms;
  Records<History> history;
  Records<Cotangents> cotangents;
  Records<StateBar> state_bars;
  Records<ZBar> z_bars, z_bar_history;
  StepResponse step_response;

  JMMSE_INLINE Workspace(const Shape& s, Real* memory)
      : Shaped{s},
        limits(s),
        arena(memory),
        totals(arena.take_one<ModelTotals>()),
        factor(s, arena),
        prior(s, arena),
        later_z(arena.take_columns(s.n, s.n)),
        later_flat(arena.take_columns(s.n)),
        response(arena.take_columns(s.n, s.n)),
        curvature(arena.take_columns(s.n, s.n)),
        curvature_root(arena.take_columns(root_rows(s), s.n * (kCareful && reads_evidence(s)))),
        peak_curvature(arena.take_columns(s.n)),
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
        log_scales(s, arena, kLogScale),
        covariances(s, arena, kCov),
        reading_mean(s, arena, kReadingMean),
        reading_var(s, arena, kReadingVar),
        reading_cov(s, arena, kReadingCov),
        mean_bar(s, arena, kMeanBar),
        var_bar(s, arena, kVarBar),
        cov_bar(s, arena, kCovBar),
        reading_mean_bar(s, arena, kReadingMeanBar),
        reading_var_bar(s, arena, kReadingVarBar),
        reading_cov_bar(s, arena, kReadingCovBar),
        of_rows(arena.take_columns(s.m, 2 + s.has_dense_noise() * (3 + s.n * s.has(kNoiseBar)))),
        staging(arena.reserve(staging_size(s))),
        links(s, arena, s.block * s.goes_back()),
        terms(s, arena, s.block * reads_evidence(s)),
        history(s, arena, s.block * s.goes_back()),
        cotangents(s, arena, s.bundle * s.is_reverse()),
        state_bars(s, arena, s.bundle * reads_states(s)),
        z_bars(s, arena, s.bundle),
        z_bar_history(s, arena, s.block),
        step_response(s, arena) {}

  // In any lane, now or later.
  JMMSE_INLINE bool may_have_exact_rows() const {
    return takes_exact_rows(s_) && (s_.varies(kNoise) || any(totals.has_exact != 0));
  }

 private:
  JMMSE_INLINE static Count factoring_size(const Shape& s) { return Count(s.n + 9) * (s.prior_cols + s.process_cols); }

  JMMSE_INLINE static Count staging_size(const Shape& s) {
    auto block = [&](Slot slot) INLINED { return Count(entries_of(s, slot)) * copies(s, s.varies(slot)); };
    return block(kH) + block(kNoise) + block(kTransition) + block(kProcess) + s.has(kAdded) * block(kAdded) +
           s.has(kProcessBar) * block(kProcessBar) + s.n * (s.n + s.prior_cols) + s.block * (s.m + s.n);
  }
};

// A pass over one block, Pass<N>(workspace, ...).run(block). N is n where that is known in advance, or else 0.
template <template <int> class Pass, int N, class... Args>
JMMSE_OUTLINE void run_sized(const Shape& given, Real* memory, Block block, Args... args) {
  const Shape& shape = Shaped::with_size<N>(given);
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
