// Draws a request's path through the lists: as one bar for a row, or with a line for each stay.

import { element, resize, setText } from "./dom.js";
import { duration } from "./format.js";
import { colourOf, paint } from "./lists.js";

const share = (seconds, scale) => `${(100 * seconds) / (scale || 1)}%`;

// The bar's full width stands for `scale` seconds.
export function drawBar(bar, { path }, scale) {
  resize(bar, path.length, () => element("i")).forEach((segment, index) => {
    const stay = path[index];
    paint(segment, colourOf(stay.list));
    segment.style.width = share(stay.seconds, scale);
    segment.style.marginLeft = index ? "" : share(stay.after, scale);
  });
  bar.title = path.map((stay) => `${stay.list} ${duration(stay.seconds)}`).join(", ");
}

export function drawWaterfall(list, { path, age }) {
  const before = path.length ? path[0].after : age;
  const stays = before > 0 ? [{ list: "before any list", after: 0, seconds: before, times: 1 }, ...path] : path;
  const create = () => element("li", "", element("span"), element("span", "bar", element("i")), element("span"));
  resize(list, stays.length, create).forEach((line, index) => {
    const stay = stays[index];
    const [name, bar, seconds] = line.children;
    paint(line, colourOf(stay.list));
    setText(name, stay.times > 1 ? `${stay.list} × ${stay.times}` : stay.list);
    bar.firstChild.style.marginLeft = share(stay.after, age);
    bar.firstChild.style.width = share(stay.seconds, age);
    setText(seconds, duration(stay.seconds));
  });
}
