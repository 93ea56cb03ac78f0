// Draws a request's timeline: as one bar in a row, or as a waterfall with a line for each entry.

import { element, resize, setText } from "./dom.js";
import { duration } from "./format.js";
import { colourOf, paint } from "./lists.js";

const percentOf = (seconds, scale) => `${(100 * seconds) / (scale || 1)}%`;

// The bar's full width stands for `scale` seconds.
export function drawBar(bar, { path }, scale) {
  resize(bar, path.length, () => element("i")).forEach((segment, index) => {
    const entry = path[index];
    paint(segment, colourOf(entry.list));
    segment.style.width = percentOf(entry.seconds, scale);
    segment.style.marginLeft = index ? "" : percentOf(entry.after, scale);
  });
  bar.title = path.map((entry) => `${entry.list} ${duration(entry.seconds)}`).join(", ");
}

export function drawWaterfall(list, { path, age }) {
  const before = path.length ? path[0].after : age;
  const entries = before > 0 ? [{ list: "before any list", after: 0, seconds: before, times: 1 }, ...path] : path;
  const create = () => element("li", "", element("span"), element("span", "bar", element("i")), element("span"));
  resize(list, entries.length, create).forEach((line, index) => {
    const entry = entries[index];
    const [name, bar, seconds] = line.children;
    paint(line, colourOf(entry.list));
    setText(name, entry.times > 1 ? `${entry.list} × ${entry.times}` : entry.list);
    bar.firstChild.style.marginLeft = percentOf(entry.after, age);
    bar.firstChild.style.width = percentOf(entry.seconds, age);
    setText(seconds, duration(entry.seconds));
  });
}
