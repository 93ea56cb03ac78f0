// One request's row. Rows are reused, so Abort is in the details dialog, which always shows the same request.

import { openDetails } from "./details.js";
import { element, setText } from "./dom.js";
import { drawBar } from "./timeline.js";

// On a touch screen, :hover sticks to whatever was tapped last.
const IN_USE = `:focus-visible, :active, .opened${matchMedia("(hover: hover)").matches ? ", :hover" : ""}`;

const shown = new WeakMap();

export const requestIn = (row) => shown.get(row)?.request;

// Whether the row is hovered, focused or open. Such a row must keep its position and its request.
export const isInUse = (row) => row.firstChild.matches(IN_USE);

export function createRow() {
  const cells = ["rid", "bar", "why", "number", "number", "number"].map((name) => element("span", name));
  const button = element("button", "row", ...cells);
  const row = element("li", "", button);
  button.addEventListener("click", () => {
    const { request, arrivedAt } = shown.get(row);
    button.classList.add("opened");
    openDetails(request.rid, arrivedAt, () => button.classList.remove("opened"));
  });
  return row;
}

// `numbers` maps each column's heading to its text. `now` is the time at which the request had its `age`.
export function showRow(row, request, { now, scale, why, numbers }) {
  const [rid, bar, reason, ...cells] = row.firstChild.children;
  const columns = Object.entries(numbers);
  shown.set(row, { request, arrivedAt: now - request.age });
  row.classList.remove("left");
  setText(rid, request.rid);
  drawBar(bar, request, scale);
  setText(reason, why);
  rid.title = request.rid;
  reason.title = why;
  cells.forEach((cell, index) => setText(cell, columns[index][1]));
  row.firstChild.ariaLabel = [request.rid, why, ...columns.map((column) => column.join(" "))].join(", ");
}

export function markLeft(row) {
  row.classList.add("left");
  setText(row.querySelector(".why"), "has moved on");
  row.firstChild.ariaLabel = `${requestIn(row).rid}, has moved on`;
}
