// From an XLA call's buffers to a Job.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>

#include "job.h"
#include "xla/ffi/api/ffi.h"

#define JMMSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace jmmse {

namespace ffi = xla::ffi;

// The attribute that layout.py writes: the fields of a Shape up to `varying`, then the slot of each array.
using Fields = ffi::Span<const int64_t>;
constexpr size_t kIntFields = offsetof(Shape, bundle) / sizeof(int) + 1, kFields = kIntFields + 1;

inline Shape read_shape(Fields fields) {
  int numbers[kIntFields];
  std::copy_n(fields.begin(), kIntFields, numbers);
  Shape shape{};
  memcpy(static_cast<void*>(&shape), numbers, sizeof numbers);
  shape.varying = fields[kIntFields];
  for (size_t i = kFields; i < fields.size(); ++i) shape.slots |= Count(1) << fields[i];
  return shape;
}

// An array as its owner holds it. Its last two axes belong to one problem.
struct Buffer {
  void* data;
  const int64_t* sizes;
  int rank, entry_bytes;
};

// A buffer's batch axes, which are all but its last two.
struct BatchLayout {
  const int64_t* sizes = nullptr;  // null for an array that is absent
  int rank = 0;
  Count problem_bytes = 0;

  bool spans(int axis) const { return sizes && sizes[axis] != 1; }

  // In bytes, and 0 along an axis that shares the array.
  Count stride(int axis) const {
    if (!spans(axis)) return 0;
    Count bytes = problem_bytes;
    for (int inner = axis + 1; inner < rank; ++inner) bytes *= sizes[inner];
    return bytes;
  }
};

// Makes `axis` the job's next one outwards. If every array simply runs on into it, the last one grows instead.
inline void append_axis(Job& job, const BatchLayout (&layouts)[kSlots], int axis, Count size) {
  int last = job.axes - 1;
  bool runs_on = last >= 0;
  for (int slot = 0; runs_on && slot < kSlots; ++slot) {
    runs_on = layouts[slot].stride(axis) == job.arrays[slot].stride[last] * job.size[last];
  }
  if (runs_on) {
    job.size[last] *= size;
    return;
  }
  for (int slot = 0; slot < kSlots; ++slot) job.arrays[slot].stride[job.axes] = layouts[slot].stride(axis);
  job.size[job.axes++] = size;
}

// The arrays that belong to a model, beside the mask.
constexpr Slot kOfModel[] = {kPrior,     kFlat,       kH,          kNoise,           kMap,
                             kAdded,     kTransition, kProcess,    kPosteriorFactor, kCov,
                             kVar,       kReadingCov, kReadingVar, kInnovationVar,   kWeights,
                             kPredicted, kProjection, kBasis,      kLengths};

// Batch axes are read from the buffers, since a device may hold only a part of each. Those along which only the
// data differ go innermost, so that a model's problems are numbered in a row.
//
// Say that y has the batch (5, 2, 3) and H has (1, 2, 3). The first axis repeats each model, so it comes first,
// with strides of 6 problems in y and 0 in H. The other two merge into one of size 6, with a stride of one problem
// in both. That makes 6 models of 5 repeats, and problem 7 is repeat 2 of model 1: y[2, 0, 1] and H[0, 0, 1].
template <class BufferAt>
Job read_job(Fields fields, BufferAt buffer_at) {
  Job job{};
  job.shape = read_shape(fields);
  BatchLayout layouts[kSlots];
  for (size_t i = 0; kFields + i < fields.size(); ++i) {
    auto [data, sizes, rank, entry_bytes] = buffer_at(i);
    int slot = fields[kFields + i];
    layouts[slot] = {sizes, rank - 2, entry_bytes * sizes[rank - 2] * sizes[rank - 1]};
    job.arrays[slot].data = static_cast<char*>(data);
    job.bytes[slot] = std::accumulate(sizes, sizes + rank, Count(entry_bytes), std::multiplies());
  }

  Slot spanning = job.shape.has(kSignal) ? kSignal : job.shape.is_routine() ? kProduct : job.shape.progress();
  const BatchLayout& batch = layouts[spanning];
  job.models = job.repeats = job.slices = job.abreast = 1;
  for (bool of_models : {false, true}) {
    for (int axis = batch.rank - 1; axis >= 0; --axis) {
      // In a routine, a mask belongs to the data.
      bool model_differs = !job.shape.shared || (!job.shape.is_routine() && layouts[kMask].spans(axis));
      for (Slot slot : kOfModel) model_differs |= layouts[slot].spans(axis);
      if (!batch.spans(axis) || model_differs != of_models) continue;
      (of_models ? job.models : job.repeats) *= batch.sizes[axis];
      append_axis(job, layouts, axis, batch.sizes[axis]);
    }
  }
  if (job.axes == 0) job.size[job.axes++] = 1;
  return job;
}

inline Job read_job(Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return read_job(fields, [&](size_t i) {
    ffi::AnyBuffer a = i < args.size() ? *args.get<ffi::AnyBuffer>(i) : **results.get<ffi::AnyBuffer>(i - args.size());
    return Buffer{a.untyped_data(), a.dimensions().begin(), int(a.dimensions().size()),
                  int(ffi::ByteWidth(a.element_type()))};
  });
}

inline Count divide_up(Count a, Count b) { return (a + b - 1) / b; }

// Splits each model's problems until there are about `wanted` items, in whole groups of lanes.
inline void slice(Job& job, Count wanted, int lanes) {
  Count slices = divide_up(wanted, job.models);
  if (slices > lanes / 2) slices = divide_up(slices, lanes) * lanes;
  job.slices = job.abreast = std::min(slices, job.repeats);
}

}  // namespace jmmse
