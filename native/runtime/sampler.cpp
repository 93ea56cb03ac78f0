#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace headrace {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kImpossible = -kInfinity;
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
                  : greedy       ? kernels_.find(logits, 0, vocabulary_, row.peak, kInfinity)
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
  if (sampling.allowed) {
    const Index covered = std::min(vocabulary_, 8 * std::ssize(*sampling.allowed));
    kernels_.mask(logits, covered, sampling.allowed->c_str());
    std::fill(logits + covered, logits + vocabulary_, kImpossible);
  }
  return !sampling.history.empty() || !sampling.logit_bias.empty() || !sampling.banned.empty() || sampling.allowed;
}

Index Sampler::draw(const Distribution& row, const Sampling& sampling, double uniform) {
  if (sampling.top_k == 0 || sampling.top_k >= vocabulary_) {
    const double floor = sampling.top_p < 1 ? trim_to_nucleus(row, sampling.top_p) : kSmallest;
    return draw_from(static_cast<float>(std::max(floor, sampling.min_p)), uniform);
  }
  const auto kept_mass = [&] { return mass_of(kept_.data(), kept_.data() + kept_.size()); };
  collect_likeliest(row.logits, sampling.top_k);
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

// Draws among the tokens that weigh at least `floor`: first a run of them, and then one of the run.
Index Sampler::draw_from(float floor, double uniform) {
  constexpr Index kRun = 512;
  masses_.assign(1, 0);  // before each run, and after the last
  for (Index first = 0; first < vocabulary_; first += kRun) {
    masses_.push_back(masses_.back() +
                      kernels_.mass_from(&weights_[first], std::min(kRun, vocabulary_ - first), floor));
  }
  const double threshold = uniform * masses_.back();
  const Index run = std::ranges::upper_bound(masses_, threshold) - masses_.begin() - 1;
  double mass = masses_[run];
  Index drawn = kNoToken;  // the run's last, should rounding leave its mass short
  for (Index token = run * kRun; token < std::min((run + 1) * kRun, vocabulary_) && mass <= threshold; ++token) {
    if (weights_[token] < floor) continue;
    mass += weights_[token];
    drawn = token;
  }
  return drawn;
}

// Returns a floor that only the weights of the nucleus reach. Whole passes narrow down the band of weights in which the
// nucleus ends. Only the tokens in that band are ranked, and those that are left out lose their weight.
float Sampler::trim_to_nucleus(const Distribution& row, double top_p) {
  constexpr int kMostPasses = 8, kFewTokens = 64;
  const double wanted = top_p * row.total;
  // Tokens lighter than this cannot, all together, make up the mass that top-p leaves out.
  float floor = static_cast<float>(std::max((row.total - wanted) / static_cast<double>(2 * vocabulary_), kSmallest));
  float ceiling = 2;
  double from_floor = row.total, from_ceiling = 0;
  for (int pass = 0; pass < kMostPasses && from_floor - from_ceiling > kFewTokens * floor; ++pass) {
    const float middle = std::sqrt(floor * ceiling);
    const double mass = kernels_.mass_from(weights_.data(), vocabulary_, middle);
    if (mass >= wanted && mass > 0) {
      floor = middle, from_floor = mass;
    } else {
      ceiling = middle, from_ceiling = mass;
    }
  }
  kept_.clear();
  for (Index token = 0; (token = kernels_.find(weights_.data(), token, vocabulary_, floor, ceiling)) < vocabulary_;
       ++token) {
    kept_.push_back({row.logits[token], static_cast<std::int32_t>(token)});
  }
  if (kept_.empty()) return floor;
  const Candidate last = end_of_nucleus(wanted - from_ceiling);
  for (const Candidate& candidate : kept_) {
    if (last < candidate) weights_[candidate.token] = 0;
  }
  return floor;
}

// Keeps the `count` best possible tokens, in one pass whose bar rises as better ones turn up.
void Sampler::collect_likeliest(const float* logits, Index count) {
  float bar = -kLargest;
  const auto trim = [&] {
    ranking_ = kept_;
    std::nth_element(ranking_.begin(), ranking_.begin() + count - 1, ranking_.end());
    const Candidate last = ranking_[count - 1];
    std::erase_if(kept_, [&](Candidate candidate) { return last < candidate; });
    bar = std::nextafter(last.logit, kInfinity);  // a later token loses a tie
  };
  kept_.clear();
  for (Index token = 0; (token = kernels_.find(logits, token, vocabulary_, bar, kInfinity)) < vocabulary_; ++token) {
    kept_.push_back({logits[token], static_cast<std::int32_t>(token)});
    if (std::ssize(kept_) == 2 * count) trim();
  }
  if (std::ssize(kept_) > count) trim();
}

// The last of the fewest best kept tokens that weigh `mass` together, or of all. Bisects the ranking, and never sorts
// it.
Sampler::Candidate Sampler::end_of_nucleus(double mass) {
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
  return *low;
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
