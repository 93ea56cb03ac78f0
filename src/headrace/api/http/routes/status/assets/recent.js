// The most recently finished requests, drawn on one time scale.

import { byId, resize, setText } from "./dom.js";
import { count, duration } from "./format.js";
import { createRow, isInUse, showRow } from "./row.js";

const table = byId("recent-rows");

export function showRecent({ recent }, filtered) {
  const held = [...table.children].some(isInUse);
  const none = filtered ? "None has this id" : "None yet";
  setText(byId("recent-note"), held ? "Held while you look" : recent.length ? "" : none);
  if (held) return;
  const scale = Math.max(...recent.map((request) => request.age));
  resize(table, recent.length, createRow).forEach((row, index) => {
    const request = recent[index];
    const numbers = {
      "first token": duration(request.first_token_seconds),
      output: count(request.output_tokens),
      total: duration(request.age),
    };
    const why = request.status ? `error ${request.status}` : request.finish_reason;
    row.classList.toggle("failed", request.finish_reason === "abort");
    showRow(row, request, { now: request.ended_at, scale, why, numbers });
  });
}
