// Stands in for the kernel's warp.h, so that the device code runs on a CPU. emulator.cc has the bodies.
#pragma once

#include <string.h>

#define JMMSE_ON_GPU
#include "job.h"

#define JMMSE_KERNEL extern "C" void
#define JMMSE_PARAMETER const

char* shared_memory();
unsigned thread_number();
long long block_number();
long long block_count();
void sync_warp();
unsigned votes(bool vote);
void finish_copies();

namespace emulator {

using Kernel = void(jmmse::Job);

// Returns what the kernel did wrong, or null.
extern "C" const char* run_grid(Kernel* kernel, const jmmse::Job* job, unsigned blocks, int shared_bytes);

long long shuffle(long long bits, int thread);
void start_copy(void* shared, const void* global, int bytes);

}  // namespace emulator

template <class T>
T from_thread(T value, int thread) {
  long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(bits, thread);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
void start_copy(T* shared, const T* global) {
  emulator::start_copy(shared, global, sizeof(T));
}
