// The problems that a warp is working on. In a first path its 32 threads load and store them together, through
// shared memory, so that neighbouring threads touch neighbouring addresses.
#pragma once

class Group {
 public:
  // `item` is that of this thread's team. A team that is not `used` repeats another's, and stores nothing. In a retry,
  // neither does a problem that is not pending.
  JMMSE_INLINE Group(const Job& job, Count item, bool used) : job_(job), item_(item), used_(used) {
    go_to_step(0);
    // Of the items that share a model, only the first stores its results.
    stores_model_ = !shape().shared || (item % job.slices == 0 && (!kRetry || job.progress(problem_) == kPendingModel));
    if (kRetry) keep_pending();
  }

  // Moves on to the next step at which there is work, and returns whether there is one.
  JMMSE_INLINE bool go_to_next_work(Count& step) {
    while (go_to_step(++step)) {
      if (!kRetry || keep_pending()) return true;
    }
    return false;
  }

  JMMSE_INLINE void go_to_model() {
    if (!shape().shared) return;
    go_to_step(0);
    active_ = active_ && stores_model_;
  }

  JMMSE_INLINE bool is_same_for_all(Slot slot) const { return job_.is_same_for_all(slot); }
  JMMSE_INLINE bool follows_another() const { return false; }

  // A first path starts a copy that `wait` completes, so that all of a group's loads are in flight at once.
  template <class T>
  JMMSE_OUTLINE void load(Slot slot, Matrix<T> a) {
    if constexpr (!kRetry)
      transfer<Float>(slot, a, [](int, Float* global, Real* shared) { start_copy(shared, global); });
    else if (!shape().stored_single)
      load_as<Float>(slot, a);
    else if (slot == kNoise && shape().noise_form == kDiagonal)
      load_as<StoredVariance>(slot, a);
    else
      load_as<float>(slot, a);
  }

  template <class T>
  JMMSE_OUTLINE void store(Slot slot, Matrix<T> a) {
    if (shape().has(slot)) shape().stored_single ? store_as<float>(slot, a) : store_as<double>(slot, a);
  }

  template <class Stored, class T>
  JMMSE_INLINE void load_as(Slot slot, Matrix<T> a) {
    transfer<Stored>(slot, a, [](int, Stored* global, Real* shared) { *shared = Float(*global); });
  }

  template <class Stored, class T>
  JMMSE_INLINE void store_as(Slot slot, Matrix<T> a) {
    unsigned active = votes(active_);
    transfer<Stored>(slot, a, [=](int team, Stored* global, Real* shared) {
      if (active >> (team * kTeam) & 1) *global = Stored(*shared);
    });
    sync_warp();
  }

  JMMSE_INLINE void wait() {
    if (!kRetry) finish_copies();
    sync_warp();
  }

 private:
  JMMSE_INLINE Shape shape() const { return shape_of(job_); }

  // Moves to each item's problem at a step, and returns whether there is such a step.
  JMMSE_OUTLINE bool go_to_step(Count step) {
    if (shape().shared && step >= job_.bundle()) return false;
    Count problem = shape().shared ? job_.problem(item_, step) : item_;
    active_ = used_ && problem >= 0;
    if (problem >= 0) problem_ = problem;
    if (kRetry) return true;
    first_ = from_thread(problem_, 0);
    in_a_row_ =
        !any(problem_ != first_ + team_number()) && (job_.axes == 1 || first_ % job_.size[0] + kTeams <= job_.size[0]);
    return true;
  }

  JMMSE_INLINE bool keep_pending() {
    active_ = active_ && job_.progress(problem_) < 0;
    return any(active_);
  }

  // copy(team, global, shared) for every number of every team's matrix.
  template <class Number, class T, class Copy>
  JMMSE_INLINE void transfer(Slot slot, Matrix<T> a, Copy copy) {
    if constexpr (kRetry)
      transfer_by_team<Number>(slot, a, copy);
    else
      transfer_by_warp<Number>(slot, a, copy);
  }

  template <class Number, class T, class Copy>
  JMMSE_INLINE void transfer_by_team(Slot slot, Matrix<T> a, Copy copy) {
    const int cols = a.cols * sizeof(T) / sizeof(Real);
    Number* global = reinterpret_cast<Number*>(job_.address(slot, problem_));
    each(0, a.rows * cols,
         [&](int e) { copy(team_number(), global + e, reinterpret_cast<Real*>(&a(e / cols)) + e % cols); });
  }

  template <class Number, class T, class Copy>
  JMMSE_INLINE void transfer_by_warp(Slot slot, Matrix<T> a, Copy copy) {
    constexpr int parts = sizeof(T) / sizeof(Real);
    const int cols = a.cols * parts, size = a.rows * cols, total = size * kTeams;
    Real* first_team = reinterpret_cast<Real*>(a.data) - team_number() * team_memory(job_);
    auto shared = [&](unsigned team, unsigned e) {
      return first_team + team * team_memory(job_) +
             (a.stride == a.cols ? e : e / cols * (a.stride * parts) + e % cols);
    };
    sync_warp();
    if (size == 0) return;
    if (kTeams == 1 || (in_a_row_ && job_.arrays[slot].stride[0] == Count(size * sizeof(Number)))) {
      Number* global = reinterpret_cast<Number*>(job_.address(slot, first_)) + thread_number();
      // The thread's number is split off, so that the rest of each address is a constant.
      const unsigned team = thread_number() / size, e = thread_number() % size;
      const bool regular = size % kWarp == 0 ? a.stride == a.cols || kWarp % cols == 0 : kWarp % size == 0;
      Real* own = shared(team, e);
#pragma unroll 32
      for (int i = 0; i < total; i += kWarp) {
        unsigned at = i + thread_number();
        if (i + kWarp > total && at >= unsigned(total)) break;
        if (regular)
          copy(team + i / size, global + i, own + (shared(i / size, i % size) - first_team));
        else
          copy(at / size, global + i, shared(at / size, at % size));
      }
      return;
    }
    Count own = reinterpret_cast<Count>(job_.address(slot, problem_));
#pragma unroll 1
    for (int i = 0; i < total; i += kWarp) {
      unsigned at = i + thread_number(), team = smaller(at / size, kTeams - 1);
      Number* global = reinterpret_cast<Number*>(from_thread(own, team * kTeam));
      if (at < unsigned(total)) copy(team, global + at % size, shared(team, at % size));
    }
  }

  const Job& job_;
  const Count item_;
  const bool used_;
  Count problem_, first_;
  bool active_, stores_model_, in_a_row_;
};
