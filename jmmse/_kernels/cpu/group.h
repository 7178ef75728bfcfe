// The problems that the lanes are working on, and their loads and stores.
#pragma once

class Group {
 public:
  // Takes up to kLanes items, in rising order. Spare lanes repeat the last and store nothing. In a `retry`, neither
  // do problems that are not pending.
  Group(const Job& job, const Count* items, int count, bool retry, bool follows_another)
      : job_(job), count_(count), retry_(retry), follows_another_(follows_another) {
    if (count == kLanes) memcpy(items_, items, sizeof items_);
    for (int lane = 0; count < kLanes && lane < kLanes; ++lane) items_[lane] = items[smaller(lane, count - 1)];
    go_to_step(0);
    if (job.shape.shared) stores_model_ = lanes_where([&](int lane) { return is_first_and_pending(lane); });
    if (retry) keep_pending();
  }

  // Moves on to the next step at which there is work, and returns whether there is one.
  JMMSE_INLINE bool go_to_next_work(Count& step) {
    while (go_to_step(++step)) {
      if (!retry_ || keep_pending()) return true;
    }
    return false;
  }

  void go_to_model() {
    // Where the posterior's factor replaces the prior's, a later path needs that of a problem that is still pending.
    if (job_.arrays[kPosteriorFactor].data == job_.arrays[kPrior].data) {
      active_ &= lanes_where([&](int lane) { return job_.progress(problems_[lane]) >= 0; });
    }
    if (!job_.shape.shared) return;
    in_a_row_ = false;
    go_to_step(0);
    active_ &= stores_model_;
  }

  JMMSE_INLINE bool is_same_for_all(Slot slot) const { return job_.is_same_for_all(slot); }

  // The numbers of the first lane's model.
  JMMSE_INLINE const Float* model_array(Slot slot) const {
    return reinterpret_cast<const Float*>(job_.address(slot, problems_[0]));
  }

  // Whether the workspace is as the last group of this job and this path left it.
  JMMSE_INLINE bool follows_another() const { return follows_another_; }

  template <class T>
  JMMSE_INLINE void load(Slot slot, Matrix<T> a) {
    if (!is_widened()) return transfer(slot, false, as_reals(a));
    if (slot == kNoise && job_.shape.noise_form == kDiagonal) return load_as<StoredVariance>(slot, as_reals(a));
    load_as<float>(slot, as_reals(a));
  }

  template <class T>
  JMMSE_INLINE void store(Slot slot, Matrix<T> a) {
    if (!job_.shape.has(slot)) return;
    is_widened() ? store_as<float>(slot, as_reals(a)) : transfer(slot, true, as_reals(a));
  }

  // From an array of another type than Float.
  template <class Stored>
  JMMSE_INLINE void load_as(Slot slot, Matrix<Real> a) {
    load_converted<Stored>(slot, a);
  }

  template <class Stored>
  JMMSE_INLINE void store_as(Slot slot, Matrix<Real> a) {
    store_converted<Stored>(slot, a);
  }

  // Loads on a CPU are complete when they return.
  JMMSE_INLINE void wait() {}

 private:
  static constexpr int kChunk = 64;

  // A call takes a matrix by reference, since copying one that was just put together stalls the processor.
  template <class Stored>
  __attribute__((noinline)) void load_converted(Slot slot, const Matrix<Real>& a) {
    Float numbers[kLanes][kChunk];
    Spaced converted{reinterpret_cast<char*>(numbers), sizeof numbers[0]};
    with_places(slot, [&](const auto& places) INLINED {
      in_runs(a, kChunk, [&](Count skip, int count, Real* data) INLINED {
        if (places.step == 0) {
          for (int i = 0; i < count; ++i) data[i] = Float(reinterpret_cast<const Stored*>(places[0])[skip + i]);
          return;
        }
        for (int lane = 0; lane < kLanes; ++lane) {
          const Stored* __restrict from = reinterpret_cast<const Stored*>(places[lane]) + skip;
          for (int i = 0; i < count; ++i) numbers[lane][i] = Float(from[i]);
        }
        read_lanes(converted, converted[kLanes], 0, count, data);
      });
    });
  }

  template <class Stored>
  __attribute__((noinline)) void store_converted(Slot slot, const Matrix<Real>& a) {
    with_places(slot, [&](const auto& places) INLINED {
      if (a.rows * a.cols == 1 && active_ == kAllLanes && places.step == sizeof(Stored)) {
        Stored numbers[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = Stored(reinterpret_cast<const Float*>(a.data)[lane]);
        return void(memcpy(places[0], numbers, sizeof numbers));
      }
      in_runs(a, kChunk, [&](Count skip, int count, Real* data) INLINED {
        for (int lane = 0; lane < kLanes; ++lane) {
          if (!(active_ >> lane & 1)) continue;
          Stored* __restrict to = reinterpret_cast<Stored*>(places[lane]) + skip;
          for (int i = 0; i < count; ++i) to[i] = Stored(reinterpret_cast<const Float*>(data + i)[lane]);
        }
      });
    });
  }

  // Moves to each item's next problem, and returns whether there is such a step.
  bool go_to_step(Count step) {
    if (in_a_row_ && step < full_steps_) {  // the usual case needs no division
      for (Count& problem : problems_) problem += job_.abreast;
      active_ = kAllLanes;
      in_a_row_ = is_within_axis();
      return true;
    }
    if (step >= job_.bundle()) return false;
    Count first = job_.problem(items_[0], step), last = job_.problem(items_[kLanes - 1], step);
    in_a_row_ =
        count_ == kLanes && first >= 0 && last - first == kLanes - 1 && items_[kLanes - 1] - items_[0] == kLanes - 1;
    active_ = in_a_row_ ? kAllLanes : 0;
    for (int lane = 0; in_a_row_ && lane < kLanes; ++lane) problems_[lane] = first + lane;
    for (int lane = 0; !in_a_row_ && lane < kLanes; ++lane) {
      Count problem = job_.problem(items_[lane], step);
      active_ |= unsigned(lane < count_ && problem >= 0) << lane;
      if (problem >= 0 || step == 0)
        problems_[lane] = problem >= 0 ? problem : items_[lane] / job_.slices * job_.repeats;
    }
    in_a_row_ &= is_within_axis();
    if (in_a_row_ && job_.shape.shared) {
      Count further = (job_.repeats - 1 - last % job_.repeats) / job_.abreast;
      full_steps_ = step + further < job_.bundle() ? step + further + 1 : job_.bundle();
    }
    return true;
  }

  template <class F>
  JMMSE_INLINE unsigned lanes_where(F holds) const {
    unsigned lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= unsigned(holds(lane)) << lane;
    return lanes;
  }

  bool keep_pending() {
    return active_ &= lanes_where([&](int lane) { return job_.progress(problems_[lane]) < 0; });
  }

  // Of the items that share a model, only the first stores its results.
  bool is_first_and_pending(int lane) const {
    return items_[lane] % job_.slices == 0 && (!retry_ || job_.progress(problems_[lane]) == kPendingModel);
  }

  JMMSE_INLINE bool is_widened() const { return JMMSE_BITS == 64 && job_.shape.stored_single; }

  template <class T>
  JMMSE_INLINE static Matrix<Real> as_reals(Matrix<T> a) {
    constexpr int parts = sizeof(T) / sizeof(Real);
    return {reinterpret_cast<Real*>(a.data), a.rows, a.cols * parts, a.stride * parts};
  }

  // run(skip, count, data) for runs of up to `most` numbers that are neighbours both in `a` and in its array.
  template <class F>
  JMMSE_INLINE static void in_runs(const Matrix<Real>& a, int most, F run) {
    bool is_packed = a.stride == a.cols;
    int rows = is_packed ? 1 : a.rows, cols = is_packed ? a.rows * a.cols : a.cols;
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < cols; j += most) run(Count(i) * cols + j, smaller(most, cols - j), &a(i, j));
    }
  }

  bool is_within_axis() const { return job_.axes == 1 || problems_[0] % job_.size[0] + kLanes <= job_.size[0]; }

  template <class F>
  JMMSE_INLINE void with_places(Slot slot, F use) const {
    if (in_a_row_) return use(Spaced{job_.address(slot, problems_[0]), job_.arrays[slot].stride[0]});
    Scattered places;
    for (int lane = 0; lane < kLanes; ++lane) places.at[lane] = job_.address(slot, problems_[lane]);
    use(places);
  }

  __attribute__((noinline)) void transfer(Slot slot, bool storing, const Matrix<Real>& a) {
    const char* end = job_.arrays[slot].data + job_.bytes[slot];
    bool is_lower = a.cols > kLanes && a.stride != a.cols && holds_triangle(slot, storing);
    with_places(slot, [&](const auto& places) INLINED {
      in_runs(a, 1 << 30, [&](Count skip, int count, Real* data) INLINED {
        int used = is_lower ? lower_part(skip / a.cols, count) : count;
        storing ? write_lanes(places, active_, skip, used, data) : read_lanes(places, end, skip, used, data);
        if (used == count) return;
        for (int j = used; !storing && j < count; ++j) data[j] = 0;
        for (int lane = 0; storing && lane < kLanes; ++lane) {
          if (active_ >> lane & 1) write_zeros(reinterpret_cast<Float*>(places[lane]) + skip + used, count - used);
        }
      });
    });
  }

  // Above the diagonal of a large factor there are only zeros, which need no transposing.
  JMMSE_INLINE bool holds_triangle(Slot slot, bool storing) const {
    const Shape& s = job_.shape;
    return storing ? slot == kPosteriorFactor : slot == kPrior && s.prior_form == kTriangular && !s.has(kMap);
  }

  // How many of the `count` numbers in a row reach to its diagonal, in whole vectors, or all if few are left.
  JMMSE_INLINE static int lower_part(int row, int count) {
    int used = ((row + 1) * (1 + JMMSE_COMPLEX) + kLanes - 1) / kLanes * kLanes;
    return used + kLanes <= count ? used : count;
  }

  // At least a vector of them.
  JMMSE_INLINE static void write_zeros(Float* to, int count) {
    Real zero = 0;
    for (int j = 0; j < count; j += kLanes) memcpy(to + smaller(j, count - kLanes), &zero, sizeof zero);
  }

  const Job& job_;
  const int count_;
  const bool retry_, follows_another_;
  Count items_[kLanes], problems_[kLanes];
  unsigned active_, stores_model_;
  bool in_a_row_ = false;  // whether the problems are neighbours along the innermost axis
  Count full_steps_ = 0;   // before this step, every lane then has a problem
};
