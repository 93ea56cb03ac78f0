// From a row of logits to a token and its scores, as `Sampler` in core/sampling.py lays down.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/common.h"

namespace headrace {

constexpr Index kNoToken = -2;

using TokenValue = std::pair<Index, double>;

struct Sampling {
  double temperature = 0;
  Index top_k = 0;
  double top_p = 1, min_p = 0;
  std::uint64_t seed = 0, choice = 0;
  double repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  std::vector<TokenValue> logit_bias;
  std::vector<Index> history, banned;
  std::optional<std::string> allowed;  // a bit for each token
};

struct LogprobOptions {
  Index top = 0;
  std::vector<Index> token_ids;
};

struct Readout {
  std::optional<Index> target;  // scored instead of a draw, with the default `sampling`
  Sampling sampling;
  std::optional<LogprobOptions> logprobs;

  void check(Index vocabulary) const;
};

struct Reading {
  Index token = kNoToken;
  double logprob = 0;
  std::vector<TokenValue> top;
  std::vector<double> asked;
};

// One thread's sampler, which keeps its working memory from row to row.
class Sampler {
 public:
  Sampler(const Kernels& kernels, Index vocabulary) : kernels_(kernels), vocabulary_(vocabulary) {}

  // Reads the token at `position`. Edits the logits in place.
  Reading read(float* logits, const Readout& readout, Index position);

 private:
  struct Candidate {
    float logit;
    std::int32_t token;

    // The likelier ranks first, and then the lower id.
    bool operator<(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token < other.token);
    }
  };

  // The softmax of a row: token t weighs exp((logits[t] - peak) * coldness).
  struct Distribution {
    const float* logits;
    float peak, coldness;
    double total;
  };

  bool edit(float* logits, const Sampling& sampling) const;
  Index draw(const Distribution& row, const Sampling& sampling, double uniform);
  Index draw_from(float floor, double uniform);
  float trim_to_nucleus(const Distribution& row, double top_p);
  void collect_likeliest(const float* logits, Index count);
  Candidate end_of_nucleus(double mass);
  double mass_of(const Candidate* begin, const Candidate* end) const;
  void report(const Distribution& row, const LogprobOptions& options, Reading& reading);

  const Kernels& kernels_;
  Index vocabulary_;
  std::vector<float> weights_;
  std::vector<double> masses_;
  std::vector<Candidate> kept_;  // by token id
  std::vector<Candidate> ranking_;
};

}  // namespace headrace
