// Turns a row of logits into a token and its logprobs, as `Sampler` in core/sampling.py specifies.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/common.h"

namespace headrace {

// This is returned in place of a token if a logit is NaN or +inf, or if no token is allowed.
constexpr Index kNoToken = -2;

using TokenValue = std::pair<Index, double>;

struct SamplingParams {
  double temperature = 0;
  Index top_k = 0;
  double top_p = 1, min_p = 0;
  std::uint64_t seed = 0, sample_index = 0;
  double repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  std::vector<TokenValue> logit_bias;
  // The tokens that the penalties count, and the tokens that must not be sampled.
  std::vector<Index> history, banned;
  std::optional<std::string> allowed;  // the grammar mask, with one bit for each token
};

struct LogprobOptions {
  Index top = 0;
  std::vector<Index> token_ids;
};

struct LogitsRequest {
  // A known token whose logprob is wanted. If it is set, nothing is sampled, and `sampling` keeps its default values.
  std::optional<Index> target;
  SamplingParams sampling;
  std::optional<LogprobOptions> logprobs;

  void check(Index vocab_size) const;
};

struct SampledToken {
  Index token = kNoToken;
  double logprob = 0;
  std::vector<TokenValue> top;
  std::vector<double> requested;
};

// One thread's sampler, which keeps its working memory from row to row.
//
// It never sorts the vocabulary. Vectorized passes compute each token's weight, which is its unnormalized probability,
// and find the few candidates that have to be ranked.
class Sampler {
 public:
  Sampler(const Kernels& kernels, Index vocab_size) : kernels_(kernels), vocab_size_(vocab_size) {}

  // Samples the token at `position`, or takes the target, and computes its logprobs. Edits the logits in place.
  SampledToken sample(float* logits, const LogitsRequest& request, Index position);

 private:
  struct Candidate {
    float logit;
    std::int32_t token;

    // The likelier token ranks first. Ties go to the lower id.
    bool operator<(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token < other.token);
    }
  };

  // The softmax of a row: token t has the weight exp((logits[t] - max_logit) * inv_temperature).
  struct Distribution {
    const float* logits;
    float max_logit, inv_temperature;
    double total;
  };

  bool process_logits(float* logits, const SamplingParams& sampling) const;
  Index sample_token(const Distribution& row, const SamplingParams& sampling, double uniform);
  Index sample_above(float floor, double uniform);
  float trim_to_nucleus(const Distribution& row, double top_p);
  void collect_top_k(const float* logits, Index count);
  Candidate end_of_nucleus(double mass);
  double mass_of(const Candidate* begin, const Candidate* end) const;
  void compute_logprobs(const Distribution& row, const LogprobOptions& options, SampledToken& result);

  const Kernels& kernels_;
  Index vocab_size_;
  std::vector<float> weights_;  // the weight of each token
  std::vector<double> masses_;
  std::vector<Candidate> kept_;     // the current candidates, in the order of their token ids
  std::vector<Candidate> ranking_;  // a copy of `kept_` that may be reordered
};

}  // namespace headrace
