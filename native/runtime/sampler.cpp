#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace headrace {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr double kLargest = std::numeric_limits<float>::max();
constexpr double kSmallest = std::numeric_limits<float>::min();

float saturate(double value) { return static_cast<float>(std::clamp(value, -kLargest, kLargest)); }

// One step of splitmix64.
std::uint64_t mix(std::uint64_t z) {
  z += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

double uniform(const Sampling& sampling, Index position) {
  return static_cast<double>(mix(mix(mix(sampling.seed) ^ sampling.choice) ^ position) >> 11) * 0x1p-53;
}

void penalize(float* logits, const Sampling& sampling) {
  std::vector<Index> history = sampling.history;
  std::sort(history.begin(), history.end());
  for (auto run = history.begin(); run != history.end();) {
    const auto next = std::upper_bound(run, history.end(), *run);
    const double logit = logits[*run], penalty = sampling.repetition_penalty;
    if (logit != kImpossible) {
      const double tax = sampling.frequency_penalty * static_cast<double>(next - run) + sampling.presence_penalty;
      logits[*run] = saturate((logit > 0 ? logit / penalty : logit * penalty) - tax);
    }
    run = next;
  }
}

void mask(float* logits, Index vocabulary, const std::string& allowed) {
  const Index covered = std::min(vocabulary, 8 * std::ssize(allowed));
  for (Index token = 0; token < covered; ++token) {
    if (!(allowed[token / 8] >> token % 8 & 1)) logits[token] = kImpossible;
  }
  std::fill(logits + covered, logits + vocabulary, kImpossible);
}

}  // namespace

void Readout::check(Index vocabulary) const {
  if (target) require_below(*target, vocabulary, "scored token");
  for (const auto& [token, bias] : sampling.logit_bias) require_below(token, vocabulary, "biased token");
  for (const Index token : sampling.history) require_below(token, vocabulary, "penalized token");
  for (const Index token : sampling.banned) require_below(token, vocabulary, "banned token");
  require(sampling.temperature >= 0 && sampling.top_k >= 0 && sampling.top_p >= 0 && sampling.min_p <= 1,
          "a sampling parameter is out of range");
  if (!logprobs) return;
  require(logprobs->top >= 0, "the number of top logprobs is negative");
  for (const Index token : logprobs->token_ids) require_below(token, vocabulary, "asked token");
}

Reading Sampler::read(float* logits, const Readout& readout, Index position) {
  const Sampling& sampling = readout.sampling;
  Peak peak = kernels_.peak(logits, vocabulary_);
  if (peak.sound && edit(logits, sampling)) peak = kernels_.peak(logits, vocabulary_);
  if (!peak.sound || peak.value == kImpossible) return {};

  const bool greedy = sampling.temperature == 0;
  Distribution row{logits, peak.value, greedy ? 1 : saturate(std::max(1 / sampling.temperature, kSmallest)), 0};
  if (!greedy || readout.logprobs) {
    weights_.resize(vocabulary_ + kSlack);
    row.total = kernels_.weigh(logits, vocabulary_, row.peak, row.coldness, weights_.data());
  }
  Reading reading;
  reading.token = readout.target ? *readout.target
                  : greedy       ? kernels_.find(logits, 0, vocabulary_, row.peak)
                                 : draw(row, sampling, uniform(sampling, position));
  if (readout.logprobs) report(row, *readout.logprobs, reading);
  return reading;
}

// Returns whether there was anything to do.
bool Sampler::edit(float* logits, const Sampling& sampling) const {
  penalize(logits, sampling);
  for (const auto& [token, bias] : sampling.logit_bias) {
    if (logits[token] != kImpossible) logits[token] = saturate(logits[token] + bias);
  }
  for (const Index token : sampling.banned) logits[token] = kImpossible;
  if (sampling.allowed) mask(logits, vocabulary_, *sampling.allowed);
  return !sampling.history.empty() || !sampling.logit_bias.empty() || !sampling.banned.empty() || sampling.allowed;
}

Index Sampler::draw(const Distribution& row, const Sampling& sampling, double uniform) {
  const auto kept_mass = [&] { return mass_of(kept_.data(), kept_.data() + kept_.size()); };
  double total = row.total;
  if (sampling.top_k > 0 && sampling.top_k < vocabulary_) {
    collect_likeliest(row.logits, sampling.top_k);
    total = kept_mass();
  } else {
    // Tokens lighter than this cannot, all together, make up the mass that top-p leaves out.
    const double outside_nucleus = (1 - sampling.top_p) * total / static_cast<double>(vocabulary_);
    collect_heavy(row.logits, std::max({sampling.min_p, outside_nucleus / 2, kSmallest}));
  }
  if (sampling.top_p < 1) keep_nucleus(sampling.top_p * total);
  if (sampling.min_p > 0) std::erase_if(kept_, [&](Candidate c) { return weights_[c.token] < sampling.min_p; });

  const double threshold = uniform * kept_mass();
  double mass = 0;
  for (const Candidate& candidate : kept_) {
    mass += weights_[candidate.token];
    if (mass > threshold) return candidate.token;
  }
  return kNoToken;
}

// Keeps the `count` best possible tokens, in one pass whose bar rises as better ones turn up.
void Sampler::collect_likeliest(const float* logits, Index count) {
  float bar = -kLargest;
  const auto trim = [&] {
    ranking_ = kept_;
    std::nth_element(ranking_.begin(), ranking_.begin() + count - 1, ranking_.end());
    const Candidate last = ranking_[count - 1];
    std::erase_if(kept_, [&](Candidate candidate) { return last < candidate; });
    bar = std::nextafter(last.logit, -kImpossible);  // a later token loses a tie
  };
  kept_.clear();
  for (Index token = 0; (token = kernels_.find(logits, token, vocabulary_, bar)) < vocabulary_; ++token) {
    kept_.push_back({logits[token], static_cast<std::int32_t>(token)});
    if (std::ssize(kept_) == 2 * count) trim();
  }
  if (std::ssize(kept_) > count) trim();
}

void Sampler::collect_heavy(const float* logits, double least_weight) {
  kept_.resize(vocabulary_);
  Index count = 0;
  for (std::int32_t token = 0; token < vocabulary_; ++token) {
    kept_[count] = {logits[token], token};
    count += weights_[token] >= least_weight;  // without a branch, which would be unpredictable
  }
  kept_.resize(count);
}

// Keeps the fewest best tokens that weigh `mass` together, or all. Bisects the ranking, and so never sorts it.
void Sampler::keep_nucleus(double mass) {
  ranking_ = kept_;
  Candidate *low = ranking_.data(), *high = low + ranking_.size();  // the last token to keep is between them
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
  std::erase_if(kept_, [&](Candidate candidate) { return *low < candidate; });
}

double Sampler::mass_of(const Candidate* begin, const Candidate* end) const {
  double mass = 0;
  for (; begin != end; ++begin) mass += weights_[begin->token];
  return mass;
}

void Sampler::report(const Distribution& row, const LogprobOptions& options, Reading& reading) {
  const double log_total = std::log(row.total);
  const auto logprob = [&](Index token) {
    return saturate((static_cast<double>(row.logits[token]) - row.peak) * row.coldness - log_total);
  };
  reading.logprob = logprob(reading.token);
  for (const Index token : options.token_ids) reading.asked.push_back(logprob(token));
  if (options.top == 0) return;
  collect_likeliest(row.logits, std::min(options.top, vocabulary_));
  std::sort(kept_.begin(), kept_.end());
  for (const Candidate& candidate : kept_) reading.top.emplace_back(candidate.token, logprob(candidate.token));
}

}  // namespace headrace
