// The one series that a thread is working on, and its loads and stores.
#pragma once

class Group : Shaped {
 public:
  // `places` is memory for where the series lies in each array. An array within the Group would keep all of it out of
  // registers.
  JMMSE_INLINE Group(const Job& job, const Shape& shape, Count series, char** places)
      : Shaped{shape}, places_(places), stores_model_(!shape.shared || series % job.repeats == 0) {
    unrolled<kJobArrays>([&](int slot) {
      if (s_.has(Slot(slot))) places_[slot] = job.address(Slot(slot), series);
    });
    go_to_model();
  }

  JMMSE_INLINE bool go_to(int) { return stores_ = true; }
  // A model's results are stored with its first series.
  JMMSE_INLINE void go_to_model() { stores_ = stores_model_; }
  JMMSE_INLINE void turn_round() {}

  JMMSE_INLINE void load(Slot slot, Real* to, Block block) {
    if (slot == kMask) return load_as<unsigned char>(slot, to, block);
    s_.stored_single ? load_as<float>(slot, to, block) : load_as<double>(slot, to, block);
  }

  JMMSE_INLINE void store(Slot slot, const Real* from, Block block) {
    if (s_.has(slot)) put(slot, Run(s_, slot, block), [=](int i) { return from[i]; });
  }

  JMMSE_INLINE void load(Slot slot, Real* to) { load(slot, to, Block(s_, 1, 0)); }
  JMMSE_INLINE void store(Slot slot, const Real* from) { store(slot, from, Block(s_, 1, 0)); }

  // Overwrites every step of a result with NaN.
  JMMSE_INLINE void blank(Slot slot, int steps, Mask where) {
    for (int index = 0; s_.has(slot) && where && index < count_blocks(s_, steps); ++index) {
      put(slot, Run(s_, slot, Block(s_, steps, index)), [](int) { return not_a_number(); });
    }
  }

 private:
  template <class Stored>
  JMMSE_INLINE void load_as(Slot slot, Real* to, Block block) {
    Run run(s_, slot, block);
    const Stored* from = reinterpret_cast<const Stored*>(places_[slot]) + run.skip;
    for (int i = 0; i < run.count; ++i) to[i] = Real(from[i]);
  }

  template <class F>
  JMMSE_INLINE void put(Slot slot, Run run, F value) {
    if (!stores_) return;
    if (slot == s_.progress() || slot == kStep) return put_as<int>(slot, run, value);
    s_.stored_single ? put_as<float>(slot, run, value) : put_as<double>(slot, run, value);
  }

  template <class Stored, class F>
  JMMSE_INLINE void put_as(Slot slot, Run run, F value) {
    Stored* to = reinterpret_cast<Stored*>(places_[slot]) + run.skip;
    for (int i = 0; i < run.count; ++i) to[i] = Stored(value(i));
  }

  char** places_;
  const bool stores_model_;
  bool stores_;
};
