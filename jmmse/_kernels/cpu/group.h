// The problems that the lanes are working on, and their loads and stores.
#pragma once

class Group {
 public:
  // Takes up to kLanes items, in rising order. Spare lanes repeat the last and store nothing.
  Group(const Job& job, const Count* items, int count) : job_(job), count_(count) {
    if (count == kLanes) memcpy(items_, items, sizeof items_);
    for (int lane = 0; count < kLanes && lane < kLanes; ++lane) items_[lane] = items[smaller(lane, count - 1)];
    go_to_step(0);
  }

  // Moves to each item's next problem, and returns whether there is such a step.
  bool go_to_step(Count step) {
    if (step > 0 && in_a_row_ && (step + 1) * job_.slices <= job_.repeats) {  // the usual case needs no division
      for (Count& problem : problems_) problem += job_.slices;
      active_ = kAllLanes;
      in_a_row_ = is_within_axis();
      return true;
    }
    if (step >= job_.steps()) return false;
    Count first = job_.problem(items_[0], step), last = job_.problem(items_[kLanes - 1], step);
    in_a_row_ =
        count_ == kLanes && first >= 0 && last - first == kLanes - 1 && items_[kLanes - 1] - items_[0] == kLanes - 1;
    active_ = in_a_row_ ? kAllLanes : 0;
    for (int lane = 0; in_a_row_ && lane < kLanes; ++lane) problems_[lane] = first + lane;
    for (int lane = 0; !in_a_row_ && lane < kLanes; ++lane) {
      Count problem = job_.problem(items_[lane], step);
      active_ |= unsigned(lane < count_ && problem >= 0) << lane;
      if (problem >= 0) problems_[lane] = problem;
    }
    in_a_row_ &= is_within_axis();
    return true;
  }

  // Of the items that share a model, only the first stores its covariance.
  void go_to_model() {
    if (!job_.shape.shared) return;
    go_to_step(0);
    for (int lane = 0; lane < kLanes; ++lane) active_ &= ~(unsigned(items_[lane] % job_.slices != 0) << lane);
  }

  JMMSE_INLINE bool is_same_for_all(Slot slot) const { return job_.is_same_for_all(slot); }

  JMMSE_INLINE void only_where(Mask where) {
    for (int lane = 0; lane < kLanes; ++lane) active_ &= ~(unsigned(!in_lane(where, lane)) << lane);
  }

  template <class T>
  JMMSE_INLINE void load(Slot slot, Matrix<T> a) {
    constexpr int parts = sizeof(T) / sizeof(Real);
    transfer(slot, false, reinterpret_cast<Real*>(a.data), a.rows, a.cols * parts, a.stride * parts);
  }

  template <class T>
  JMMSE_INLINE void store(Slot slot, Matrix<T> a) {
    constexpr int parts = sizeof(T) / sizeof(Real);
    if (job_.shape.has(slot))
      transfer(slot, true, reinterpret_cast<Real*>(a.data), a.rows, a.cols * parts, a.stride * parts);
  }

  template <class Integer>
  __attribute__((noinline)) void load_integers(Slot slot, Matrix<Real> a) {
    constexpr int kChunk = 64;
    Float numbers[kLanes][kChunk];
    Spaced converted{reinterpret_cast<char*>(numbers), sizeof numbers[0]};
    for (int first = 0; first < a.rows; first += kChunk) {
      int count = smaller(kChunk, a.rows - first);
      with_places(slot, [&](const auto& places) INLINED {
        for (int lane = 0; lane < kLanes; ++lane) {
          const Integer* __restrict from = reinterpret_cast<const Integer*>(places[lane]) + first;
          for (int i = 0; i < count; ++i) numbers[lane][i] = from[i];
        }
      });
      read_lanes(converted, converted[kLanes], 0, count, a.data + first);
    }
  }

  __attribute__((noinline)) void store_integers(Slot slot, Matrix<Real> a) {
    int numbers[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = int(reinterpret_cast<const Float*>(a.data)[lane]);
    with_places(slot, [&](const auto& places) INLINED {
      if (active_ == kAllLanes && places.step == sizeof(int)) return void(memcpy(places[0], numbers, sizeof numbers));
      for (int lane = 0; lane < kLanes; ++lane) {
        if (active_ >> lane & 1) memcpy(places[lane], numbers + lane, sizeof(int));
      }
    });
  }

  // Loads on a CPU are complete when they return.
  JMMSE_INLINE void wait() {}

 private:
  bool is_within_axis() const { return job_.axes == 1 || problems_[0] % job_.size[0] + kLanes <= job_.size[0]; }

  template <class F>
  JMMSE_INLINE void with_places(Slot slot, F use) const {
    if (in_a_row_) return use(Spaced{job_.address(slot, problems_[0]), job_.arrays[slot].stride[0]});
    Scattered places;
    for (int lane = 0; lane < kLanes; ++lane) places.at[lane] = job_.address(slot, problems_[lane]);
    use(places);
  }

  __attribute__((noinline)) void transfer(Slot slot, bool storing, Real* data, int rows, int cols, int stride) {
    if (rows == 0 || cols == 0) return;
    if (stride == cols) cols *= rows, rows = 1;
    const char* end = job_.arrays[slot].data + job_.arrays[slot].bytes;
    with_places(slot, [&](const auto& places) INLINED {
      for (int i = 0; i < rows; ++i) {
        if (storing)
          write_lanes(places, active_, Count(i) * cols, cols, data + i * stride);
        else
          read_lanes(places, end, Count(i) * cols, cols, data + i * stride);
      }
    });
  }

  const Job& job_;
  const int count_;
  Count items_[kLanes], problems_[kLanes];
  unsigned active_;
  bool in_a_row_;  // whether the problems are neighbours along the innermost axis
};
