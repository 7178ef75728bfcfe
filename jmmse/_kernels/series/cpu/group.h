// The series that the lanes are working on, and their loads and stores.
#pragma once

class Group {
 public:
  // For each member of the bundles: where each lane's series lies, and a bit for each lane that stores its results.
  struct Member {
    Scattered places[kSlots];
    unsigned active;
  };

  // Spare lanes repeat the last item, and a bundle that has run out its first member.
  Group(const Job& job, const Count* items, int count, bool retry, Member* members) : job_(job), members_(members) {
    for (int index = 0; index < job.shape.bundle; ++index) {
      Member& member = members[index];
      member.active = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        Count item = items[smaller(lane, count - 1)], series = job.problem(item, index);
        member.active |= unsigned(lane < count && series >= 0 && (!retry || job.progress(series) < 0)) << lane;
        if (series < 0) series = job.problem(item, 0);
        for (Count slots = job.shape.slots; slots; slots &= slots - 1) {
          Slot slot = Slot(__builtin_ctzll(slots));
          member.places[slot].at[lane] = job.address(slot, series);
        }
        // A model's results are stored with its first series.
        if (index == 0) stores_model_ |= unsigned(item % job.slices == 0) << lane;
      }
    }
    go_to_model();
  }

  // Returns whether any lane has work there.
  JMMSE_INLINE bool go_to(int member) {
    member_ = members_ + member, active_ = member_->active;
    return active_ != 0;
  }
  JMMSE_INLINE void go_to_model() { member_ = members_, active_ = member_->active & stores_model_; }
  JMMSE_INLINE void turn_round() { is_going_back_ = true; }

  // A block of an array, or its one step if it is constant.
  __attribute__((noinline)) void load(Slot slot, Real* to, Block block) {
    Run run(job_.shape, slot, block);
    if (slot == kMask) return load_as<unsigned char>(slot, run, to);
    if (kCareful && job_.shape.stored_single) return load_as<float>(slot, run, to);
    const Scattered& places = member_->places[slot];
    if (job_.is_same_for_all(slot)) return read_lanes(Spaced{places[0], 0}, nullptr, run.skip, run.count, to);
    read_lanes(places, job_.arrays[slot].data + job_.bytes[slot], run.skip, run.count, to);
    if (job_.shape.varies(slot)) prefetch_next<Float>(places, run);
  }

  __attribute__((noinline)) void store(Slot slot, const Real* from, Block block) {
    if (!job_.shape.has(slot) || !active_) return;
    Run run(job_.shape, slot, block);
    if (slot == job_.shape.progress() || slot == kStep) return store_as<int>(slot, run, from);
    if (kCareful && job_.shape.stored_single) return store_as<float>(slot, run, from);
    write_lanes(member_->places[slot], active_, run.skip, run.count, from);
  }

  JMMSE_INLINE void load(Slot slot, Real* to) { load(slot, to, Block(job_.shape, 1, 0)); }
  JMMSE_INLINE void store(Slot slot, const Real* from) { store(slot, from, Block(job_.shape, 1, 0)); }

  // Overwrites every step of a result with NaN.
  void blank(Slot slot, int steps, Mask where) {
    Count count = job_.shape.has(slot) ? Count(steps) * entries_of(job_.shape, slot) : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      char* place = member_->places[slot][lane];
      for (Count i = 0; i < count && in_lane(where, lane) && active_ >> lane & 1; ++i) {
        job_.shape.stored_single ? reinterpret_cast<float*>(place)[i] = not_a_number()
                                 : reinterpret_cast<double*>(place)[i] = not_a_number();
      }
    }
  }

 private:
  static constexpr int kChunk = 64;

  // The hardware does not follow so many series at once.
  template <class Stored>
  JMMSE_INLINE void prefetch_next(const Scattered& places, Run run) const {
    Count step = is_going_back_ ? -run.count : run.count;
    for (int lane = 0; lane < kLanes; ++lane) {
      const char* next = places[lane] + (run.skip + step) * Count(sizeof(Stored));
      for (Count i = 0; i < Count(run.count * sizeof(Stored)); i += 64) __builtin_prefetch(next + i, 0, 2);
    }
  }

  template <class Stored>
  void load_as(Slot slot, Run run, Real* to) {
    Float numbers[kLanes + 1][kChunk];
    bool is_shared = job_.is_same_for_all(slot);
    Spaced converted{reinterpret_cast<char*>(numbers), is_shared ? 0 : Count(sizeof numbers[0])};
    for (int done = 0; done < run.count; done += kChunk) {
      int count = smaller(kChunk, run.count - done);
      for (int lane = 0; lane < (is_shared ? 1 : kLanes); ++lane) {
        const Stored* __restrict from = reinterpret_cast<const Stored*>(member_->places[slot][lane]) + run.skip + done;
        convert(from, count, numbers[lane]);
      }
      read_lanes(converted, reinterpret_cast<char*>(numbers + kLanes + 1), 0, count, to + done);
    }
    if (!is_shared && job_.shape.varies(slot)) prefetch_next<Stored>(member_->places[slot], run);
  }

  template <class Stored>
  void store_as(Slot slot, Run run, const Real* from) {
    Float numbers[kLanes][kChunk];
    for (int done = 0; done < run.count; done += kChunk) {
      int count = smaller(kChunk, run.count - done);
      write_lanes(Spaced{reinterpret_cast<char*>(numbers), sizeof numbers[0]}, active_, 0, count, from + done);
      for (int lane = 0; lane < kLanes; ++lane) {
        Stored* to = reinterpret_cast<Stored*>(member_->places[slot][lane]) + run.skip + done;
        if (active_ >> lane & 1) convert(numbers[lane], count, to);
      }
    }
  }

  // In pieces of a fixed length, which the compiler makes one instruction each.
  template <class From, class To>
  JMMSE_INLINE static void convert(const From* __restrict from, int count, To* __restrict to) {
    constexpr int kPiece = 16;
    int i = 0;
    for (; i + kPiece <= count; i += kPiece) unrolled<kPiece>([&](int k) INLINED { to[i + k] = To(from[i + k]); });
    for (; i < count; ++i) to[i] = To(from[i]);
  }

  const Job& job_;
  Member *members_, *member_;
  unsigned active_, stores_model_ = 0;
  bool is_going_back_ = false;
};
