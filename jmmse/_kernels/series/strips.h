// Neighbouring entries of a column, which are worked on together.
#pragma once

// `total`, or 0 where it is within `tolerance` of the `size` of its terms.
JMMSE_INLINE Real without_residue(Real total, Real size, Real tolerance) {
  return keep(!(magnitude(total) < tolerance * size), total);
}

#if JMMSE_LANES == 1 && defined(JMMSE_STRIP)

// With one series in a CPU's thread, a strip is a vector.
constexpr int kStrip = JMMSE_STRIP;

template <int Rows>
struct Strip {
  typedef Float Entries __attribute__((vector_size(Rows * sizeof(Float)), aligned(sizeof(Float))));
  Entries v;

  JMMSE_INLINE static Strip zero() { return {Entries{}}; }
  JMMSE_INLINE static Strip at(const Real& top) { return {*reinterpret_cast<const Entries*>(&top)}; }
  JMMSE_INLINE void store(Real& top) const { *reinterpret_cast<Entries*>(&top) = v; }
  JMMSE_INLINE Strip operator*(Real b) const { return {v * b}; }
  JMMSE_INLINE Strip operator+(Strip b) const { return {v + b.v}; }
  JMMSE_INLINE Strip operator-(Strip b) const { return {v - b.v}; }
};

template <int Rows>
JMMSE_INLINE Strip<Rows> magnitude(Strip<Rows> a) {
  return {a.v > -a.v ? a.v : -a.v};
}

template <int Rows>
JMMSE_INLINE Strip<Rows> without_residue(Strip<Rows> total, Strip<Rows> size, Real tolerance) {
  return {magnitude(total).v < size.v * tolerance ? total.zero().v : total.v};
}

constexpr bool kStripIsVector = true;

#else

// Otherwise its entries keep as many sums under way.
constexpr int kStrip = 4;

template <int Rows>
struct Strip {
  Real v[Rows];

  template <class F>
  JMMSE_INLINE static Strip of(F entry) {
    Strip strip;
    unrolled<Rows>([&](int i) INLINED { strip.v[i] = entry(i); });
    return strip;
  }

  JMMSE_INLINE static Strip zero() {
    return of([](int) INLINED { return Real(0); });
  }
  JMMSE_INLINE static Strip at(const Real& top) {
    return of([&](int i) INLINED { return (&top)[i]; });
  }
  JMMSE_INLINE void store(Real& top) const {
    unrolled<Rows>([&](int i) INLINED { (&top)[i] = v[i]; });
  }
  JMMSE_INLINE Strip operator*(Real b) const {
    return of([&](int i) INLINED { return v[i] * b; });
  }
  JMMSE_INLINE Strip operator+(Strip b) const {
    return of([&](int i) INLINED { return v[i] + b.v[i]; });
  }
  JMMSE_INLINE Strip operator-(Strip b) const {
    return of([&](int i) INLINED { return v[i] - b.v[i]; });
  }
};

template <int Rows>
JMMSE_INLINE Strip<Rows> magnitude(Strip<Rows> a) {
  return a.of([&](int i) INLINED { return magnitude(a.v[i]); });
}

template <int Rows>
JMMSE_INLINE Strip<Rows> without_residue(Strip<Rows> total, Strip<Rows> size, Real tolerance) {
  return total.of([&](int i) INLINED { return without_residue(total.v[i], size.v[i], tolerance); });
}

constexpr bool kStripIsVector = false;

#endif

// body(top, bottom, strip) for the rows [begin, end), where `strip` has the type that holds [top, bottom).
template <int Rows = kStrip, class F>
JMMSE_INLINE void in_strips(int begin, int end, F body) {
  int first = begin + unsigned(end - begin) % Rows;
  if constexpr (Rows > 1) in_strips<kStripIsVector ? Rows / 2 : 1>(begin, first, body);
  for (int i = first; i < end; i += Rows) body(i, i + Rows, Strip<Rows>());
}

template <class F>
JMMSE_INLINE void independently(int begin, int end, F body) {
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC ivdep
#endif
  for (int i = begin; i < end; ++i) body(i);
}
