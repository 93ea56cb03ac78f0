// The live requests. Each non-empty list has a group of rows, and the empty lists share a line in the footer.

import { byId, element, resize, setText } from "./dom.js";
import { count, duration } from "./format.js";
import { colourOf, listsOf, paint } from "./lists.js";
import { createRow, isInUse, markLeft, requestIn, showRow } from "./row.js";

// A list stays visible, and the panel keeps its height, for this many updates after emptying, so that the page does not
// jump.
const LINGER = 10;

const container = byId("lists");
const quietFor = new Map(); // updates since each list last had a request
let heights = [];

export function showLive(overview, filtered) {
  const lists = listsOf(overview);
  const requests = lists.flatMap((list) => list.requests);
  const view = { now: overview.time, scale: Math.max(0, ...requests.map((request) => request.age)) };
  const groups = resize(container, lists.length, createGroup);
  // Nothing above a row that is in use may change its height.
  const lastInUse = isInUseBelow() ? groups.length : groups.findLastIndex((group) => rowsOf(group).some(isInUse));
  lists.forEach((list, index) => {
    const group = groups[index];
    const quiet = list.requests.length || (list.count && !filtered) ? 0 : (quietFor.get(list.name) ?? LINGER) + 1;
    quietFor.set(list.name, quiet);
    if (index > lastInUse) group.hidden = quiet > (filtered ? 0 : LINGER);
    const assigned = index > lastInUse ? list.requests : assignRows(rowsOf(group), list.requests, index === lastInUse);
    showGroup(group, list, assigned, view);
  });
  showOthers(lists.filter((_, index) => groups[index].hidden));
  setText(byId("live-note"), lastInUse < 0 ? "" : "Rows keep their places");
  byId("no-live").hidden = groups.some((group) => !group.hidden);
  setText(byId("no-live"), filtered ? "No live request has this id." : "No request is live.");
  if (lastInUse < 0) holdHeight();
}

const rowsOf = (group) => [...group.lastChild.children];

// In a narrow window, the finished requests lie under this panel.
function isInUseBelow() {
  return [...byId("recent-rows").children].some(isInUse) && byId("recent").offsetTop > byId("live").offsetTop;
}

function createGroup() {
  const heading = element("h3", "", element("span", "swatch"), element("span", "count"), element("span", "note"));
  return element("section", "list", heading, element("ol", "rows"));
}

// Returns the request for each row. Remaining requests keep their rows, and new ones take free rows that are not in
// use.
function assignRows(rows, requests, mayGrow) {
  const unassigned = new Map(requests.map((request) => [request.rid, request]));
  const take = (rid) => {
    const request = unassigned.get(rid);
    unassigned.delete(rid);
    return request;
  };
  const kept = rows.map((row) => take(requestIn(row).rid));
  const assigned = rows.map((row, index) => kept[index] ?? (isInUse(row) ? null : take(unassigned.keys().next().value)));
  return mayGrow ? [...assigned, ...unassigned.values()] : assigned;
}

function showGroup(group, list, assigned, view) {
  const [name, total, note] = group.firstChild.children;
  const shown = assigned.filter(Boolean).length;
  paint(group, colourOf(list.name));
  setText(name, list.name);
  setText(total, count(list.count));
  setText(note, shown < list.count ? `${count(shown)} shown` : "");
  name.title = `Waits for ${list.waits_for}`;
  resize(group.lastChild, assigned.length, createRow).forEach((row, index) => {
    const request = assigned[index];
    if (!request) return markLeft(row);
    const numbers = { prompt: count(request.prompt_tokens), output: count(request.output_tokens) };
    showRow(row, request, { ...view, why: request.waits_for, numbers: { ...numbers, age: duration(request.age) } });
  });
}

function showOthers(lists) {
  resize(byId("other-lists"), lists.length, () => element("li", "swatch")).forEach((item, index) => {
    const list = lists[index];
    paint(item, colourOf(list.name));
    setText(item, list.count ? `${list.name} ${count(list.count)}` : list.name);
    item.title = `Waits for ${list.waits_for}`;
  });
}

function holdHeight() {
  container.style.minHeight = "";
  heights = [container.offsetHeight, ...heights].slice(0, LINGER);
  if (byId("no-live").hidden) container.style.minHeight = `${Math.max(...heights)}px`;
}
