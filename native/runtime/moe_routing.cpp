#include "runtime/moe_routing.h"

#include <cmath>
#include <numeric>

namespace headrace {
namespace {

std::vector<float> scores_of(std::span<const float> logits, MoeScoring scoring) {
  std::vector<float> scores(logits.begin(), logits.end());
  if (scoring == MoeScoring::kSigmoid) {
    for (float& score : scores) score = 1 / (1 + std::exp(-score));
    return scores;
  }
  const float max_logit = *std::max_element(scores.begin(), scores.end());
  for (float& score : scores) score = std::exp(score - max_logit);
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0f);
  for (float& score : scores) score /= total;
  return scores;
}

// Returns the indices of the `count` largest values, largest first. Ties go to the lower index. std::sort could not
// handle NaN.
std::vector<Index> top_indices(std::span<const float> values, Index count) {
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

// Applies DeepSeek's grouped routing. Groups are ranked by the sum of their two best scores, and the experts outside
// the best `top_k_groups` groups get a score of -inf.
void mask_groups(std::span<float> biased_scores, Index num_groups, Index top_k_groups) {
  const Index size = std::ssize(biased_scores) / num_groups;
  std::vector<float> sums(num_groups);
  for (Index group = 0; group < num_groups; ++group) {
    for (const Index best : top_indices(biased_scores.subspan(group * size, size), 2))
      sums[group] += biased_scores[group * size + best];
  }
  const std::vector<Index> ranked = top_indices(sums, num_groups);
  for (const Index group : std::span(ranked).subspan(top_k_groups)) {
    std::ranges::fill(biased_scores.subspan(group * size, size), -INFINITY);
  }
}

}  // namespace

void MoeRouting::check(Index experts) const {
  require(num_groups > 0 && experts % num_groups == 0 && top_k_groups > 0 && top_k_groups <= num_groups,
          "the experts must form equal groups, and top_k_groups must be between 1 and num_groups");
  require(top_k > 0 && top_k <= experts / num_groups * top_k_groups,
          "top_k must be between 1 and the number of experts in the selected groups");
  require_size(bias, experts);
  require_size(expert_scales, experts);
}

void MoeRouting::route(std::span<const float> logits, ExpertChoice* choices) const {
  const std::vector<float> scores = scores_of(logits, scoring);
  std::vector<float> biased_scores = scores;
  if (bias)
    std::transform(biased_scores.begin(), biased_scores.end(), bias->data(), biased_scores.begin(), std::plus());
  if (top_k_groups < num_groups) mask_groups(biased_scores, num_groups, top_k_groups);
  std::vector<Index> experts = top_indices(biased_scores, top_k);
  std::ranges::sort(experts);

  float total = 1e-20f;
  for (const Index expert : experts) total += scores[expert];
  const bool valid = std::ranges::none_of(logits, [](float logit) { return std::isnan(logit); });
  const float factor = !valid ? NAN : renormalize ? scale / total : scale;
  for (const Index expert : experts) {
    *choices++ = {expert, scores[expert] * factor * (expert_scales ? expert_scales->data()[expert] : 1)};
  }
}

}  // namespace headrace
