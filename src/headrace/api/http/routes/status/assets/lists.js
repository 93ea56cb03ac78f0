// What the page knows of the request lists. All of it comes from the server, so a new list needs no change here.

// Lists with the same `load` share a range of hues, in the server's order. Lists with any other load are grey.
const HUES = { running: [275, 178], capacity: [75, 30], deferred: [305, 355] };

let colours = new Map();

export const listsOf = (overview) => [overview.preparing, ...overview.lists];

export const isWaiting = (list) => list.load === "capacity" || list.load === "deferred";

export const colourOf = (name) => colours.get(name) ?? "var(--neutral)";

export function colourOfLoad(load, share = 0) {
  const [first, last] = HUES[load];
  return `oklch(var(--list-tone) ${first + share * (last - first)})`;
}

export function assignColours({ lists }) {
  const pairs = Object.keys(HUES).flatMap((load) => {
    const sameLoad = lists.filter((list) => list.load === load);
    return sameLoad.map((list, index) => [list.name, colourOfLoad(load, index / Math.max(sameLoad.length - 1, 1))]);
  });
  colours = new Map(pairs);
}

export const paint = (node, colour) => node.style.setProperty("--colour", colour);
