// Follows one request until it ends, and lets an admin abort it.

import { abortRequest, getOverview } from "./api.js";
import { byId, setText, showFacts } from "./dom.js";
import { count, duration } from "./format.js";
import { askForKeys } from "./keys.js";
import { listsOf } from "./lists.js";
import { Poller } from "./poller.js";
import { drawWaterfall } from "./timeline.js";

const MAX_SAME_ID = 20; // a client may use an id again once its request has ended
const ABORT_ERRORS = { 401: "Aborting needs the admin key.", 404: "With --grpc-mode, only gRPC takes an abort." };

const dialog = byId("details");
const abort = byId("abort");
const poller = new Poller(() => getOverview(MAX_SAME_ID, subject.rid), show, (error) => setState(error.message, false));
let subject;

// `arrivedAt` is on the server's clock. Without it, the id must be one that is never used twice.
export function openDetails(rid, arrivedAt = 0, onClose = () => {}) {
  subject = { rid, arrivedAt };
  setText(byId("details-rid"), rid);
  for (const part of ["error", "timeline", "facts"]) byId(`details-${part}`).replaceChildren();
  setState("Looking it up…", false);
  dialog.addEventListener("close", onClose, { once: true });
  dialog.showModal();
  poller.start();
}

// Uses aria-disabled, because a disabled button would lose the focus.
function setState(text, abortable) {
  setText(byId("details-state"), text);
  abort.ariaDisabled = String(!abortable);
}

function find(overview) {
  const distance = (request) => Math.abs((request.ended_at ?? overview.time) - request.age - subject.arrivedAt);
  return [...listsOf(overview).flatMap((list) => list.requests), ...overview.recent]
    .filter((request) => request.rid === subject.rid)
    .sort((one, other) => distance(one) - distance(other))[0];
}

function show(overview) {
  const request = find(overview);
  if (!request) return setState(overview.problem ?? "The server no longer knows this request.", false);
  if (request.finish_reason) {
    poller.stop();
    setState(describeFinish(request), false);
  } else {
    const current = `${request.list} for ${duration(request.seconds_in_list)}`;
    setState(`It has been in ${current}, and waits for ${request.waits_for}.`, true);
  }
  drawWaterfall(byId("details-timeline"), request);
  const known = (value, format) => (value == null ? null : format(value));
  showFacts(byId("details-facts"), {
    [request.finish_reason ? "Total" : "Age"]: duration(request.age),
    "First token": known(request.first_token_seconds, duration),
    Prompt: count(request.prompt_tokens),
    Cached: count(request.cached_tokens),
    "Matched but recomputed": known(request.recomputed_tokens || null, count),
    Computed: known(request.computed_tokens, count),
    Output: count(request.output_tokens),
    "Output limit": known(request.max_new_tokens, count),
    Retractions: count(request.retractions),
    Priority: request.priority,
    Replica: request.dp_rank,
  });
}

function describeFinish({ finish_reason: reason, status, message }) {
  if (reason === "stop") return "It finished at a stop.";
  if (reason === "length") return "It finished at its length limit.";
  return `${status ? `It failed with status ${status}.` : "It was aborted."} ${message ?? ""}`;
}

abort.addEventListener("click", async (event) => {
  // The second half of a double click on a row can land here.
  if (abort.ariaDisabled === "true" || event.detail > 1) return;
  // A second abort would wait for the next request with this id.
  poller.stop();
  setState("Aborting…", false);
  try {
    await abortRequest(subject.rid);
    setText(byId("details-error"), "");
  } catch (error) {
    setText(byId("details-error"), `Not aborted. ${ABORT_ERRORS[error.status] ?? error.message}`);
    if (error.status === 401) askForKeys(ABORT_ERRORS[401]);
  }
  if (dialog.open) poller.start();
});
dialog.addEventListener("close", () => dialog.open || poller.stop());
