// Small kernels that pass a number to the next thread, all but the first with a fault that the emulator must find.

static float* words() { return reinterpret_cast<float*>(shared_memory()); }
static void write_own() { words()[thread_number()] = 1; }
static void read_next() { [[maybe_unused]] volatile float seen = words()[(thread_number() + 1) % 32]; }

JMMSE_KERNEL sound(jmmse::Job) { write_own(), sync_warp(), read_next(); }
JMMSE_KERNEL no_barrier(jmmse::Job) { write_own(), read_next(); }
JMMSE_KERNEL vote_for_barrier(jmmse::Job) { write_own(), votes(true), read_next(); }
JMMSE_KERNEL shuffle_for_barrier(jmmse::Job) { read_next(), from_thread(1, 0), write_own(); }
JMMSE_KERNEL overrun(jmmse::Job) { words()[thread_number() + 1] = 1; }
JMMSE_KERNEL lone_vote(jmmse::Job) { thread_number() ? sync_warp() : void(votes(true)); }

JMMSE_KERNEL wait_after_barrier(jmmse::Job) {
  static const float one = 1;
  start_copy(words() + thread_number(), &one), sync_warp(), finish_copies(), read_next();
}

extern "C" const char* fault_of(emulator::Kernel* kernel) {
  jmmse::Job job{};
  return emulator::run_grid(kernel, &job, 1, 32 * sizeof(float));
}
