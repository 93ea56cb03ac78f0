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

export function showKvCache({ kv, window_kv: windows, device_kv: device, states }) {
  const others = [
    { pool: windows, name: "windows", title: "Sliding windows" },
    { pool: device, name: "device", title: "Device pool" },
    { pool: states, name: "states", title: "Recurrent states" },
  ].filter(({ pool }) => pool);
  const pools = [kv, ...others.map(({ pool }) => pool)];
  const usage = (pool) => percent(pool.used / (pool.capacity || 1));
  setText(value, usage(kv));
  const usages = others.map(({ pool, name }) => `; ${name} ${usage(pool)}`);
  setText(caption, `of ${compact(kv.capacity)} tokens${usages.join("")}`);
  const createMeter = () => element("div", "meter", ...PARTS.map((part) => element("i", part)));
  resize(meters, pools.length, createMeter).forEach((meter, index) => {
    const pool = pools[index];
    PARTS.forEach((part, at) => (meter.children[at].style.flexGrow = pool[part]));
    const exact = PARTS.map((part) => `${count(pool[part])} ${part}`).join(", ");
    meter.title = index ? `${others[index - 1].title}: ${exact}` : exact;
  });
  showFacts(parts, Object.fromEntries(PARTS.map((part) => [part, compact(kv[part])])));
  PARTS.forEach((part, at) => (parts.children[at].firstChild.className = `swatch ${part}`));
}
