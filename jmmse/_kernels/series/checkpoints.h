// The state before each block, for the way back. Only this grows with the length of a series.
#pragma once

enum Direction { kSave, kRestore };

class Checkpoints : Shaped {
 public:
  // In Reals.
  JMMSE_INLINE static Count size(const Shape& s, int steps) {
    return s.goes_back() * Count(count_blocks(s, steps)) * (factor_size(s) + s.bundle * member_size(s));
  }

  // Its numbers lie `spacing` apart. The threads of a warp interleave theirs, so that they touch neighbouring
  // addresses.
  JMMSE_INLINE Checkpoints(const Shape& s, Real* memory, int spacing) : Shaped{s}, memory_(memory), spacing_(spacing) {}

  // The other parts of a factor serve the checks of the first visit alone.
  template <Direction kDirection>
  JMMSE_INLINE void factor(int index, const Factor& f) const {
    Real* at = place(index, 0);
    for (int j = 0; j < s_.n; ++j) copy<kDirection>(at, f.L.column(j).block(j, s_.n - j));
    copy<kDirection>(at, f.flat), copy<kDirection>(at, f.ignored), copy<kDirection>(at, f.lasting);
    copy<kDirection>(at, Columns{&f.has_exact, 1, 1, 1});
  }

  template <Direction kDirection>
  JMMSE_INLINE void means(int index, int member, Columns means) const {
    Real* at = place(index, factor_size(s_) + member * member_size(s_));
    copy<kDirection>(at, means.columns(0, mean_columns(s_)));
  }

  template <Direction kDirection>
  JMMSE_INLINE void z_bar(int index, int member, ZBar bar) const {
    Real* at = place(index, factor_size(s_) + member * member_size(s_) + s_.n * mean_columns(s_));
    copy<kDirection>(at, bar.mean), copy<kDirection>(at, bar.covariance);
  }

 private:
  JMMSE_INLINE static Count factor_size(const Shape& s) {
    return Count(s.n) * (s.n + 1) / 2 + s.n * (2 + kCareful) + 1;
  }
  // A gradient reads no probe on the way back.
  JMMSE_INLINE static int mean_columns(const Shape& s) { return s.is_reverse() ? 1 : kTrackColumns; }
  JMMSE_INLINE static Count member_size(const Shape& s) {
    Arena measure(nowhere);
    ZBar one(s, measure);
    return s.n * mean_columns(s) + measure.used();
  }

  JMMSE_INLINE Real* place(int index, Count offset) const {
    return memory_ + (index * (factor_size(s_) + s_.bundle * member_size(s_)) + offset) * spacing_;
  }

  // Moves `at` past the copy.
  template <Direction kDirection>
  JMMSE_INLINE void copy(Real*& at, Columns a) const {
    for (int j = 0; j < a.cols; ++j) {
      for (int i = 0; i < a.rows; ++i, at += spacing_) {
        if constexpr (kDirection == kSave) *at = a(i, j);
        if constexpr (kDirection == kRestore) a(i, j) = *at;
      }
    }
  }

  Real* memory_;
  int spacing_;
};
