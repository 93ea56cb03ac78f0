// Prints what this machine can do on a given number of threads: read memory, multiply and add float32, and, where it
// has the instruction, take bfloat16 dot products. Each is the best of a few passes, since noise only ever slows one.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

// Enough independent sums to hide an instruction's latency, and few enough to stay in 16 registers.
enum { SUMS = 12, STEPS = 8000000, READERS = 4, PASSES = 7, HUGE_PAGE = 2 << 20 };
static const size_t BYTES = (size_t)768 << 20;  // far beyond any cache

static Vector *memory;
static volatile float opaque = 1.0f / 1024;  // the compiler can neither predict this nor drop a store to `kept`
static volatile Vector kept;

// Each job does one thread's share, and returns how many bytes or operations that was.
static double read_memory(void) {
  size_t length = BYTES / sizeof(Vector) / omp_get_num_threads() / READERS;
  const Vector *share = memory + length * READERS * omp_get_thread_num();
  Vector sums[READERS] = {0};
  for (size_t at = 0; at < length; at++)
    for (int reader = 0; reader < READERS; reader++) sums[reader] += share[reader * length + at];
  for (int reader = 0; reader < READERS; reader++) kept = sums[reader];
  return (double)length * READERS * sizeof(Vector);
}

#define ARITHMETIC(name, operations_per_lane, next)             \
  static double name(void) {                                    \
    Vector sums[SUMS], factor = (Vector){0} + opaque;           \
    for (int n = 0; n < SUMS; n++) sums[n] = factor * (float)n; \
    for (int step = 0; step < STEPS; step++) {                  \
      _Pragma("GCC unroll 12") for (int n = 0; n < SUMS; n++) { \
        Vector sum = sums[n];                                   \
        sums[n] = next;                                         \
      }                                                         \
    }                                                           \
    for (int n = 0; n < SUMS; n++) kept = sums[n];              \
    return (double)STEPS * SUMS * LANES * operations_per_lane;  \
  }

ARITHMETIC(multiply_add, 2, sum * factor + factor)
#ifdef __AVX512BF16__
ARITHMETIC(dot_bf16, 4, _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor))
#endif

static double billions_per_second(double (*job)(void)) {
  double best = 0;
  for (int pass = 0; pass < PASSES; pass++) {
    double done = 0, started = omp_get_wtime();
#pragma omp parallel reduction(+ : done)
    done += job();
    double rate = done / (omp_get_wtime() - started) / 1e9;
    best = rate > best ? rate : best;
  }
  return best;
}

int main(int count, char **words) {
  if (count != 2 || atoi(words[1]) < 1) return fputs("usage: probe THREADS\n", stderr), 2;
  omp_set_num_threads(atoi(words[1]));
  if (!(memory = aligned_alloc(HUGE_PAGE, BYTES))) return perror("probe"), 1;
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 0x3c, BYTES);  // pages that were never written are all one page, which stays in the cache
  printf("{\"read_gb_s\": %.2f", billions_per_second(read_memory));
  printf(", \"fp32_gflop_s\": %.2f", billions_per_second(multiply_add));
#ifdef __AVX512BF16__
  printf(", \"bf16_gflop_s\": %.2f", billions_per_second(dot_bf16));
#endif
  puts("}");
}
