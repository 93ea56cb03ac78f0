// The metrics that the page charts.

import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { count, duration, ratio } from "./format.js";
import { History } from "./history.js";
import { colourOfLoad } from "./lists.js";
import { kvCacheCard, showKvCache } from "./kv_cache.js";

const history = new History();
const charts = [
  {
    title: "Throughput",
    unit: "tokens/s",
    series: { output: colourOfLoad("running", 1) },
    format: count,
    minTop: 10,
    caption: (point) => `${count(point.prompt)} prompt tokens/s`,
  },
  {
    title: "First token",
    unit: "mean",
    series: { firstToken: colourOfLoad("running") },
    format: duration,
    minTop: 0.01,
    caption: (point) => `of ${count(point.started)} ${point.started === 1 ? "request" : "requests"}`,
  },
  {
    title: "Between tokens",
    unit: "mean",
    series: { interToken: colourOfLoad("running", 0.5) },
    format: duration,
    minTop: 0.01,
    caption: (point) => `${count(1 / point.interToken)} tokens/s a request`,
  },
  {
    title: "Queue pressure",
    unit: "capacity",
    series: { capacity: colourOfLoad("capacity"), deferred: colourOfLoad("deferred") },
    format: ratio,
    minTop: 1,
    caption: (point) => `${ratio(point.deferred)} deferred`,
  },
].map((spec) => new Chart(spec));

byId("charts").append(...charts.map((chart) => chart.card), kvCacheCard);

export function showCharts(overview) {
  history.add(overview);
  for (const chart of charts) chart.show(history.points);
  showKvCache(overview);
}
