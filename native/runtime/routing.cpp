#include "runtime/routing.h"

#include <cmath>
#include <numeric>

namespace headrace {
namespace {

std::vector<float> scores_of(std::span<const float> logits, Scoring scoring) {
  std::vector<float> scores(logits.begin(), logits.end());
  if (scoring == Scoring::kSigmoid) {
    for (float& score : scores) score = 1 / (1 + std::exp(-score));
    return scores;
  }
  const float peak = *std::max_element(scores.begin(), scores.end());
  for (float& score : scores) score = std::exp(score - peak);
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0f);
  for (float& score : scores) score /= total;
  return scores;
}

// The indices of the `count` largest values, largest first, and the earliest of equals. A sort could not take a NaN.
std::vector<Index> largest(std::span<const float> values, Index count) {
  std::vector<Index> best;
  best.reserve(count + 1);
  for (Index index = 0; index < std::ssize(values); ++index) {
    auto place = best.end();
    while (place != best.begin() && values[index] > values[place[-1]]) --place;
    if (place - best.begin() == count) continue;
    best.insert(place, index);
    if (std::ssize(best) > count) best.pop_back();
  }
  return best;
}

void rule_out_groups(std::span<float> merits, Index groups, Index kept_groups) {
  const Index size = std::ssize(merits) / groups;
  std::vector<float> sums(groups);
  for (Index group = 0; group < groups; ++group) {
    for (const Index best : largest(merits.subspan(group * size, size), 2)) sums[group] += merits[group * size + best];
  }
  const std::vector<Index> ranked = largest(sums, groups);
  for (const Index group : std::span(ranked).subspan(kept_groups)) {
    std::ranges::fill(merits.subspan(group * size, size), -INFINITY);
  }
}

}  // namespace

void Routing::check(Index experts) const {
  require(groups > 0 && experts % groups == 0 && kept_groups > 0 && kept_groups <= groups,
          "the experts must form equal groups, of which some are kept");
  require(chosen > 0 && chosen <= experts / groups * kept_groups, "the kept groups must hold the experts to choose");
  require_size(bias, experts);
}

void Routing::route(std::span<const float> logits, Choice* choices) const {
  const std::vector<float> scores = scores_of(logits, scoring);
  std::vector<float> merits = scores;
  if (bias) std::transform(merits.begin(), merits.end(), bias->data(), merits.begin(), std::plus());
  if (kept_groups < groups) rule_out_groups(merits, groups, kept_groups);
  std::vector<Index> experts = largest(merits, chosen);
  std::ranges::sort(experts);

  float total = 1e-20f;
  for (const Index expert : experts) total += scores[expert];
  const bool sound = std::ranges::none_of(logits, [](float logit) { return std::isnan(logit); });
  const float factor = !sound ? NAN : renormalize ? scale / total : scale;
  for (const Index expert : experts) *choices++ = {expert, scores[expert] * factor};
}

}  // namespace headrace
