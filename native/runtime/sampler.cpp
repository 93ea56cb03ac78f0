#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace headrace {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kImpossible = -kInfinity;
constexpr double kMaxFloat = std::numeric_limits<float>::max();
constexpr double kMinFloat = std::numeric_limits<float>::min();

float saturate(double value) { return static_cast<float>(std::clamp(value, -kMaxFloat, kMaxFloat)); }

// One step of splitmix64.
std::uint64_t splitmix64(std::uint64_t z) {
  z += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// Returns a number in [0, 1) that depends only on the seed, the sample index and the position, and not on the batch.
double uniform(const SamplingParams& sampling, Index position) {
  const std::uint64_t bits = splitmix64(splitmix64(splitmix64(sampling.seed) ^ sampling.sample_index) ^ position);
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

void apply_penalties(float* logits, const SamplingParams& sampling) {
  std::vector<Index> history = sampling.history;
  std::sort(history.begin(), history.end());
  for (auto run = history.begin(); run != history.end();) {
    const auto next = std::upper_bound(run, history.end(), *run);
    const double logit = logits[*run], penalty = sampling.repetition_penalty;
    if (logit != kImpossible) {
      const double deduction = sampling.frequency_penalty * static_cast<double>(next - run) + sampling.presence_penalty;
      logits[*run] = saturate((logit > 0 ? logit / penalty : logit * penalty) - deduction);
    }
    run = next;
  }
}

}  // namespace

void LogitsRequest::check(Index vocab_size) const {
  if (target) require_below(*target, vocab_size, "target token");
  for (const auto& [token, bias] : sampling.logit_bias) require_below(token, vocab_size, "biased token");
  for (const Index token : sampling.history) require_below(token, vocab_size, "penalized token");
  for (const Index token : sampling.banned) require_below(token, vocab_size, "banned token");
  require(sampling.temperature >= 0 && sampling.top_k >= 0 && sampling.top_p >= 0 && sampling.min_p <= 1,
          "a sampling parameter is out of range");
  if (!logprobs) return;
  require(logprobs->top >= 0, "the number of top logprobs is negative");
  for (const Index token : logprobs->token_ids) require_below(token, vocab_size, "logprob token");
}

SampledToken Sampler::sample(float* logits, const LogitsRequest& request, Index position) {
  const SamplingParams& sampling = request.sampling;
  MaxLogit max_logit = kernels_.max_logit(logits, vocab_size_);
  if (max_logit.valid && process_logits(logits, sampling)) max_logit = kernels_.max_logit(logits, vocab_size_);
  if (!max_logit.valid || max_logit.value == kImpossible) return {};

  const bool greedy = sampling.temperature == 0;
  Distribution row{logits, max_logit.value, greedy ? 1 : saturate(std::max(1 / sampling.temperature, kMinFloat)), 0};
  if (!greedy || request.logprobs) {
    weights_.resize(vocab_size_ + kPadding);
    row.total = kernels_.exp_weights(logits, vocab_size_, row.max_logit, row.inv_temperature, weights_.data());
  }
  SampledToken result;
  result.token = request.target ? *request.target
                 : greedy       ? kernels_.find_in_range(logits, 0, vocab_size_, row.max_logit, kInfinity)
                                : sample_token(row, sampling, uniform(sampling, position));
  if (request.logprobs) compute_logprobs(row, *request.logprobs, result);
  return result;
}

// Applies penalties, bias, bans and the grammar mask. Returns whether the request has any of them.
bool Sampler::process_logits(float* logits, const SamplingParams& sampling) const {
  apply_penalties(logits, sampling);
  for (const auto& [token, bias] : sampling.logit_bias) {
    if (logits[token] != kImpossible) logits[token] = saturate(logits[token] + bias);
  }
  for (const Index token : sampling.banned) logits[token] = kImpossible;
  if (sampling.allowed) {
    const Index covered = std::min(vocab_size_, 8 * std::ssize(*sampling.allowed));
    kernels_.apply_mask(logits, covered, sampling.allowed->c_str());
    std::fill(logits + covered, logits + vocab_size_, kImpossible);
  }
  return !sampling.history.empty() || !sampling.logit_bias.empty() || !sampling.banned.empty() || sampling.allowed;
}

// Applies top-k, top-p and min-p, and samples from the remaining tokens by their cumulative weight, in the order of
// their ids. The likeliest token has a weight of 1, so min-p is simply a floor on the weights.
Index Sampler::sample_token(const Distribution& row, const SamplingParams& sampling, double uniform) {
  if (sampling.top_k == 0 || sampling.top_k >= vocab_size_) {
    const double floor = sampling.top_p < 1 ? trim_to_nucleus(row, sampling.top_p) : kMinFloat;
    return sample_above(static_cast<float>(std::max(floor, sampling.min_p)), uniform);
  }
  const auto kept_mass = [&] { return mass_of(kept_.data(), kept_.data() + kept_.size()); };
  collect_top_k(row.logits, sampling.top_k);
  if (sampling.top_p < 1) {
    const Candidate last = end_of_nucleus(sampling.top_p * kept_mass());
    std::erase_if(kept_, [&](Candidate candidate) { return last < candidate; });
  }
  std::erase_if(kept_, [&](Candidate candidate) { return weights_[candidate.token] < sampling.min_p; });

  const double threshold = uniform * kept_mass();
  double mass = 0;
  for (const Candidate& candidate : kept_) {
    mass += weights_[candidate.token];
    if (mass > threshold) return candidate.token;
  }
  return kNoToken;
}

// Samples among the tokens whose weight is at least `floor`. The vocabulary is divided into runs of consecutive token
// ids. The runs' total weights select a run, and only that run is then scanned token by token.
Index Sampler::sample_above(float floor, double uniform) {
  constexpr Index kRun = 512;
  masses_.assign(1, 0);  // the total weight before each run, and then after the last
  for (Index first = 0; first < vocab_size_; first += kRun) {
    masses_.push_back(masses_.back() +
                      kernels_.sum_at_least(&weights_[first], std::min(kRun, vocab_size_ - first), floor));
  }
  const double threshold = uniform * masses_.back();
  const Index run = std::ranges::upper_bound(masses_, threshold) - masses_.begin() - 1;
  double mass = masses_[run];
  Index sampled = kNoToken;  // ends as the run's last candidate if rounding leaves the mass short
  for (Index token = run * kRun; token < std::min((run + 1) * kRun, vocab_size_) && mass <= threshold; ++token) {
    if (weights_[token] < floor) continue;
    mass += weights_[token];
    sampled = token;
  }
  return sampled;
}

// Applies top-p. The nucleus is the set of tokens that top-p keeps. Afterwards, a token is in the nucleus exactly if
// its entry in `weights_` is at least the returned floor.
//
// A few passes over the whole vocabulary bisect the range of weights in which the nucleus ends. Only the tokens in that
// range are then ranked, and the ones that fall outside the nucleus have their weights set to zero.
float Sampler::trim_to_nucleus(const Distribution& row, double top_p) {
  constexpr int kMaxPasses = 8, kFewTokens = 64;
  const double wanted = top_p * row.total;
  // The tokens below this weight cannot, even together, make up the mass that top-p excludes.
  float floor = static_cast<float>(std::max((row.total - wanted) / static_cast<double>(2 * vocab_size_), kMinFloat));
  float ceiling = 2;
  double from_floor = row.total, from_ceiling = 0;
  for (int pass = 0; pass < kMaxPasses && from_floor - from_ceiling > kFewTokens * floor; ++pass) {
    const float middle = std::sqrt(floor * ceiling);
    const double mass = kernels_.sum_at_least(weights_.data(), vocab_size_, middle);
    if (mass >= wanted && mass > 0) {
      floor = middle, from_floor = mass;
    } else {
      ceiling = middle, from_ceiling = mass;
    }
  }
  kept_.clear();
  for (Index token = 0;
       (token = kernels_.find_in_range(weights_.data(), token, vocab_size_, floor, ceiling)) < vocab_size_; ++token) {
    kept_.push_back({row.logits[token], static_cast<std::int32_t>(token)});
  }
  if (kept_.empty()) return floor;
  const Candidate last = end_of_nucleus(wanted - from_ceiling);
  for (const Candidate& candidate : kept_) {
    if (last < candidate) weights_[candidate.token] = 0;
  }
  return floor;
}

// Collects in `kept_` the `count` likeliest tokens that are not masked. A single pass gathers the tokens whose logit
// reaches a threshold. Whenever it holds twice as many as are needed, it drops the worse half and raises the threshold.
void Sampler::collect_top_k(const float* logits, Index count) {
  float threshold = -kMaxFloat;
  const auto trim = [&] {
    ranking_ = kept_;
    std::nth_element(ranking_.begin(), ranking_.begin() + count - 1, ranking_.end());
    const Candidate last = ranking_[count - 1];
    std::erase_if(kept_, [&](Candidate candidate) { return last < candidate; });
    threshold = std::nextafter(last.logit, kInfinity);  // a later token loses a tie
  };
  kept_.clear();
  for (Index token = 0;
       (token = kernels_.find_in_range(logits, token, vocab_size_, threshold, kInfinity)) < vocab_size_; ++token) {
    kept_.push_back({logits[token], static_cast<std::int32_t>(token)});
    if (std::ssize(kept_) == 2 * count) trim();
  }
  if (std::ssize(kept_) > count) trim();
}

// Returns the last token that top-p keeps. Going through `kept_` from the likeliest token down, that is the token at
// which the sum of the weights reaches `mass`, or the least likely token if the sum never does. The search bisects with
// nth_element instead of sorting.
Sampler::Candidate Sampler::end_of_nucleus(double mass) {
  ranking_ = kept_;
  Candidate *low = ranking_.data(), *high = low + ranking_.size();  // the last token to keep is in this range
  while (high - low > 1) {
    Candidate* middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    const double better_half = mass_of(low, middle);
    if (better_half >= mass) {
      high = middle;
    } else {
      mass -= better_half;
      low = middle;
    }
  }
  return *low;
}

double Sampler::mass_of(const Candidate* begin, const Candidate* end) const {
  double mass = 0;
  for (; begin != end; ++begin) mass += weights_[begin->token];
  return mass;
}

void Sampler::compute_logprobs(const Distribution& row, const LogprobOptions& options, SampledToken& result) {
  const double log_total = std::log(row.total);
  const auto logprob = [&](Index token) {
    return saturate((static_cast<double>(row.logits[token]) - row.max_logit) * row.inv_temperature - log_total);
  };
  result.logprob = logprob(result.token);
  for (const Index token : options.token_ids) result.requested.push_back(logprob(token));
  if (options.top == 0) return;
  collect_top_k(row.logits, std::min(options.top, vocab_size_));
  std::sort(kept_.begin(), kept_.end());
  for (const Candidate& candidate : kept_) result.top.emplace_back(candidate.token, logprob(candidate.token));
}

}  // namespace headrace
