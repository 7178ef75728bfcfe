// From an XLA call's buffers to a Job.
#pragma once

#include <algorithm>
#include <cstdint>

#include "job.h"
#include "xla/ffi/api/ffi.h"

#define JMMSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace jmmse {

namespace ffi = xla::ffi;

// The attribute that native.py writes: these fields, then the slot of each argument and result.
enum Field {
  kBits,
  kComplex,
  kN,
  kM,
  kPriorRows,
  kPriorCols,
  kNoiseRows,
  kMappedCols,
  kPriorForm,
  kNoiseForm,
  kShared,
  kFields
};
using Fields = ffi::Span<const int32_t>;

inline Shape read_shape(Fields fields) {
  unsigned slots = 0;
  for (size_t i = kFields; i < fields.size(); ++i) slots |= 1u << fields[i];
  return {fields[kN],
          fields[kM],
          fields[kPriorRows],
          fields[kPriorCols],
          fields[kNoiseRows],
          fields[kMappedCols],
          Form(fields[kPriorForm]),
          Form(fields[kNoiseForm]),
          slots,
          fields[kShared] != 0,
          1};
}

// Batch axes are read from the buffers, since a device may hold only a part of each.
inline Job read_job(Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Job job{};
  job.shape = read_shape(fields);
  const int64_t* dimensions[kSlots] = {};
  Count stride[kSlots] = {};
  int rank = 0;
  for (size_t i = 0; i < args.size() + results.size(); ++i) {
    ffi::AnyBuffer buffer =
        i < args.size() ? *args.get<ffi::AnyBuffer>(i) : **results.get<ffi::AnyBuffer>(i - args.size());
    int slot = fields[kFields + i];
    rank = buffer.dimensions().size() - 2;
    dimensions[slot] = buffer.dimensions().begin();
    stride[slot] = ffi::ByteWidth(buffer.element_type()) * dimensions[slot][rank] * dimensions[slot][rank + 1];
    job.arrays[slot].data = static_cast<char*>(buffer.untyped_data());
    job.arrays[slot].bytes = buffer.size_bytes();
  }
  auto spans = [&](int slot, int axis) { return dimensions[slot] && dimensions[slot][axis] != 1; };

  // Axes along which only the data differ go innermost. Neighbours that run on are merged.
  job.models = job.repeats = job.slices = 1;
  for (bool of_models : {false, true}) {
    for (int axis = rank - 1; axis >= 0; --axis) {
      Count size = dimensions[kStatus][axis];
      bool model_differs = !job.shape.shared;
      for (Slot slot : {kPrior, kH, kNoise, kMask, kMap, kAdded}) model_differs |= spans(slot, axis);
      if (size == 1 || model_differs != of_models) continue;
      (of_models ? job.models : job.repeats) *= size;
      Count step[kSlots];
      bool runs_on = job.axes > 0;
      for (int slot = 0; slot < kSlots; ++slot) {
        step[slot] = spans(slot, axis) ? stride[slot] : 0;
        for (int inner = axis + 1; step[slot] && inner < rank; ++inner) step[slot] *= dimensions[slot][inner];
        runs_on = runs_on && step[slot] == job.arrays[slot].stride[job.axes - 1] * job.size[job.axes - 1];
      }
      if (runs_on) {
        job.size[job.axes - 1] *= size;
        continue;
      }
      for (int slot = 0; slot < kSlots; ++slot) job.arrays[slot].stride[job.axes] = step[slot];
      job.size[job.axes++] = size;
    }
  }
  if (job.axes == 0) job.size[job.axes++] = 1;
  return job;
}

// Splits each model's problems until there are about `wanted` items, in whole groups of lanes.
inline void slice(Job& job, Count wanted, int lanes) {
  Count slices = (wanted + job.models - 1) / job.models;
  if (slices > lanes / 2) slices = (slices + lanes - 1) / lanes * lanes;
  job.slices = std::min(slices, job.repeats);
}

}  // namespace jmmse
