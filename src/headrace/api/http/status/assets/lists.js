// What the page knows of the request lists. All of it comes from the server, so a new list needs no change here.

// The lists of one load share a range of hues, in the server's order. Any other load is grey.
const HUES = { running: [275, 178], capacity: [75, 30], deferred: [305, 355] };

let colours = new Map();

export const listsOf = (overview) => [overview.preparing, ...overview.lists];

export const isWaiting = (list) => list.load === "capacity" || list.load === "deferred";

export const colourOf = (name) => colours.get(name) ?? "var(--neutral)";

export function colourOfLoad(load, share = 0) {
  const [first, last] = HUES[load];
  return `oklch(var(--list-tone) ${first + share * (last - first)})`;
}

export function learnColours({ lists }) {
  const pairs = Object.keys(HUES).flatMap((load) => {
    const kin = lists.filter((list) => list.load === load);
    return kin.map((list, index) => [list.name, colourOfLoad(load, index / Math.max(kin.length - 1, 1))]);
  });
  colours = new Map(pairs);
}

export const paint = (node, colour) => node.style.setProperty("--colour", colour);
