// Between the user's layout, problem after problem, and the kernel's, a problem in each lane.
#pragma once

#if JMMSE_LANES > 1

// Every other run of lanes from a and then from b, separately within each span of lanes.
template <int Half, int Run, int Span, int... Lane>
JMMSE_INLINE Vector every_other(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  constexpr auto source = [](int lane) {
    int joined = (lane % Span / Run * 2 + Half) * Run + lane % Run;
    return joined / Span * kLanes + lane / Span * Span + joined % Span;
  };
  return __builtin_shufflevector(a, b, source(Lane)...);
}

template <int Half, int... Lane>
JMMSE_INLINE Vector interleaved(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (Lane / 2 + Half * kLanes / 2 + Lane % 2 * kLanes)...);
}

// v holds Size numbers for each lane in turn. Afterwards v[i] holds every lane's i-th number.
// With a Run, the same holds of runs of lanes, and the vectors lie that far apart.
template <int Size, int Run = 1, int Span = kLanes>
JMMSE_INLINE void unzip(Vector* v) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  unrolled<__builtin_ctz(Size)>([&](int) INLINED {
    Vector next[Size];
    unrolled<Size / 2>([&](int i) INLINED {
      next[i] = every_other<0, Run, Span>(v[2 * i * Run], v[(2 * i + 1) * Run], lanes);
      next[Size / 2 + i] = every_other<1, Run, Span>(v[2 * i * Run], v[(2 * i + 1) * Run], lanes);
    });
    unrolled<Size>([&](int i) INLINED { v[i * Run] = next[i]; });
  });
}

// Shuffles are cheapest within 128 bits, so squares of that size are transposed first, and then moved.
JMMSE_INLINE void transpose(Vector* v) {
  constexpr int kSide = 16 / sizeof(Float);
  unrolled<kLanes / kSide>([&](int i) INLINED { unzip<kSide, 1, kSide>(v + i * kSide); });
  unrolled<kSide>([&](int i) INLINED { unzip<kLanes / kSide, kSide>(v + i); });
}

// The inverse of unzip.
template <int Size>
JMMSE_INLINE void zip(Vector (&v)[Size]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  unrolled<__builtin_ctz(Size)>([&](int) INLINED {
    Vector next[Size];
    unrolled<Size / 2>([&](int i) INLINED {
      next[2 * i] = interleaved<0>(v[i], v[Size / 2 + i], lanes);
      next[2 * i + 1] = interleaved<1>(v[i], v[Size / 2 + i], lanes);
    });
    unrolled<Size>([&](int i) INLINED { v[i] = next[i]; });
  });
}

// Size vectors from source(0), source(1), ..., unzipped, of which the first `count` are kept.
template <int Size, class Source>
JMMSE_INLINE void read_block(Source source, Real* to, int count = Size) {
  Vector v[Size];
  unrolled<Size>([&](int i) INLINED { memcpy(&v[i], source(i), sizeof(Vector)); });
  Size == kLanes ? transpose(v) : unzip<Size>(v);
  unrolled<Size>([&](int i) INLINED {
    if (i < count) to[i].v = v[i];
  });
}

template <int Size, class Destination>
JMMSE_INLINE void write_block(const Real* from, Destination destination, int count = Size) {
  Vector v[Size];
  unrolled<Size>([&](int i) INLINED { v[i] = from[i < count ? i : 0].v; });
  Size == kLanes ? transpose(v) : zip(v);
  unrolled<Size>([&](int i) INLINED { memcpy(destination(i), &v[i], sizeof(Vector)); });
}

// Calls block<count>() if count is a power of two under kLanes.
template <int Size = kLanes / 2, class F>
JMMSE_INLINE bool if_power_of_two(int count, F block) {
  if constexpr (Size == 0)
    return false;
  else if (count != Size)
    return if_power_of_two<Size / 2>(count, block);
  else
    return block(std::integral_constant<int, Size>()), true;
}

#endif

// Where each lane's numbers lie in one array: evenly spaced, or anywhere.
struct Spaced {
  char* first;
  Count step;
  JMMSE_INLINE char* operator[](int lane) const { return first + lane * step; }
  // The hardware does not foresee the next group through so many short runs. Long ones it does, and to fetch them a
  // whole group ahead would only crowd the cache.
  static constexpr Count kLongRun = 8192;
  JMMSE_INLINE void prefetch_next(const void* at) const {
    if (step <= kLongRun) __builtin_prefetch(static_cast<const char*>(at) + kLanes * step, 0, 2);
  }
};

struct Scattered {
  char* at[kLanes];
  static constexpr Count step = -1;
  JMMSE_INLINE char* operator[](int lane) const { return at[lane]; }
  JMMSE_INLINE void prefetch_next(const void*) const {}
};

// The `count` numbers that begin `skip` numbers into each lane's place.
template <class Places>
__attribute__((noinline)) void read_lanes(const Places places, [[maybe_unused]] const char* end, Count skip, int count,
                                          Real* to) {
  auto place = [&](int lane) INLINED { return reinterpret_cast<const Float*>(places[lane]) + skip; };
  if (places.step == 0 || kLanes == 1) {
    for (int i = 0; i < count; ++i) to[i] = place(0)[i];
    return;
  }
#if JMMSE_LANES > 1
  auto ahead = [&](const Float* at) INLINED { return places.prefetch_next(at), at; };
  if (count >= kLanes) {
    for (int i = 0; i < count; i += kLanes) {
      int first = smaller(i, count - kLanes);  // the last block overlaps the one before
      read_block<kLanes>([&](int lane) INLINED { return ahead(place(lane) + first); }, to + first);
    }
    return;
  }
  auto packed = [&](auto size)
                    INLINED { read_block<size>([&](int i) INLINED { return ahead(place(0) + i * kLanes); }, to); };
  if (places.step == Count(count * sizeof(Float)) && if_power_of_two(count, packed)) return;
  bool room = true;  // to read a whole vector from every place
  for (int lane = places.step < 0 ? 0 : kLanes - 1; lane < kLanes; ++lane) {
    room &= end - places[lane] >= Count((skip + kLanes) * sizeof(Float));
  }
  if (room) return read_block<kLanes>(place, to, count);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < count; ++i) to[i].v[lane] = place(lane)[i];
  }
#endif
}

// The reverse of read_lanes, for the lanes whose bit is set in `active`.
template <class Places>
__attribute__((noinline)) void write_lanes(const Places places, unsigned active, Count skip, int count,
                                           const Real* from) {
  auto place = [&](int lane) INLINED { return reinterpret_cast<Float*>(places[lane]) + skip; };
#if JMMSE_LANES > 1
  auto ahead = [&](Float* at) INLINED { return places.prefetch_next(at), at; };
  Float spare[kLanes * kLanes + kLanes];
  if (count >= kLanes) {
    for (int i = 0; i < count; i += kLanes) {
      int first = smaller(i, count - kLanes);
      write_block<kLanes>(from + first,
                          [&](int lane) INLINED { return active >> lane & 1 ? ahead(place(lane) + first) : spare; });
    }
    return;
  }
  if (active == kAllLanes && places.step == Count(count * sizeof(Float))) {
    auto packed = [&](auto size)
                      INLINED { write_block<size>(from, [&](int i) INLINED { return ahead(place(0) + i * kLanes); }); };
    if (if_power_of_two(count, packed)) return;
    // Each lane's vector runs over into the next lane's place, which is then written.
    write_block<kLanes>(
        from, [&](int lane) INLINED { return spare + lane * count; }, count);
    memcpy(place(0), spare, count * sizeof(Vector));
    return;
  }
#endif
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!(active >> lane & 1)) continue;
    for (int i = 0; i < count; ++i) place(lane)[i] = reinterpret_cast<const Float*>(from + i)[lane];
  }
}
