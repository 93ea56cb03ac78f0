// The server's state, in a word and in a sentence.

import { byId, setText, showFacts } from "./dom.js";
import { count, duration } from "./format.js";
import { isWaiting, listsOf } from "./lists.js";

let lastSeen;

// `tone` is good, warn or bad.
export function setHeadline(state, tone, summary, reason) {
  byId("state").dataset.tone = tone;
  setText(byId("state"), state);
  setText(byId("summary"), summary);
  setText(byId("reason"), reason);
  document.title = `${state} · Headrace`;
}

export function showHeadline(overview) {
  lastSeen = new Date();
  showFacts(byId("facts"), {
    Model: overview.model,
    Weights: overview.weight_version,
    "Batch slots": count(overview.max_running_requests),
    Replicas: overview.replicas > 1 ? overview.replicas : null,
    Up: duration(overview.uptime),
    Version: overview.version,
  });
  const lists = listsOf(overview);
  const total = (some) => some.reduce((sum, list) => sum + list.count, 0);
  const running = total(lists.filter((list) => list.load === "running"));
  const waiting = lists.filter(isWaiting);
  const summary = `${count(running)} running, ${count(total(waiting))} waiting`;
  if (overview.asleep) return setHeadline("Asleep", "warn", summary, "Nothing runs until /resume_memory_occupation.");
  if (overview.paused) return setHeadline("Paused", "warn", summary, "Nothing runs until /continue_generation.");
  if (overview.problem) return setHeadline("Not ready", "bad", summary, overview.problem);
  if (!total(lists)) return setHeadline("Idle", "good", "Ready for requests", totals(overview.counters));
  setHeadline("Serving", "good", summary, longestWait(waiting) ?? totals(overview.counters));
}

function longestWait(lists) {
  const requests = lists.flatMap((list) => list.requests);
  const [longest] = requests.sort((one, other) => other.seconds_in_list - one.seconds_in_list);
  return longest && `One request has waited ${duration(longest.seconds_in_list)} for ${longest.waits_for}.`;
}

function totals({ finished_requests: finished, aborted_requests: aborted, retractions }) {
  return `Finished since launch: ${count(finished)}. Aborted: ${count(aborted)}. Retractions: ${count(retractions)}.`;
}

export function staleness() {
  return lastSeen ? `What you see is from ${lastSeen.toLocaleTimeString()}.` : "";
}
