// The KV cache card: used, cached and free tokens for each pool.

import { element, resize, setText, showFacts } from "./dom.js";
import { compact, count, percent } from "./format.js";

const PARTS = ["used", "cached", "free"];

const value = element("b");
const caption = element("p", "note");
const meters = element("div", "meters");
const parts = element("dl", "parts");
const heading = element("header", "", element("h2", "", "KV cache"));
const figure = element("p", "figure", value, " used");

export const kvCacheCard = element("article", "card kv-cache", heading, figure, caption, meters, parts);

export function showKvCache({ kv, window_kv: windows, device_kv: device }) {
  const second = windows ?? device;
  const [name, title] = windows ? ["windows", "Sliding windows"] : ["device", "Device pool"];
  const pools = second ? [kv, second] : [kv];
  const usage = (pool) => percent(pool.used / (pool.capacity || 1));
  setText(value, usage(kv));
  setText(caption, `of ${compact(kv.capacity)} tokens${second ? `; ${name} ${usage(second)}` : ""}`);
  const createMeter = () => element("div", "meter", ...PARTS.map((part) => element("i", part)));
  resize(meters, pools.length, createMeter).forEach((meter, index) => {
    const pool = pools[index];
    PARTS.forEach((part, at) => (meter.children[at].style.flexGrow = pool[part]));
    const exact = PARTS.map((part) => `${count(pool[part])} ${part}`).join(", ");
    meter.title = index ? `${title}: ${exact}` : exact;
  });
  showFacts(parts, Object.fromEntries(PARTS.map((part) => [part, compact(kv[part])])));
  PARTS.forEach((part, at) => (parts.children[at].firstChild.className = `swatch ${part}`));
}
